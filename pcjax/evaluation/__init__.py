"""Running attacks over many clouds, scoring them, and the statistics of results."""
