"""Output for people and other programs: HTML reports, plots, PLY and CSV files."""
