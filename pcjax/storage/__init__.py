"""Output directories: file ownership, atomic replacement, fingerprints and resuming."""
