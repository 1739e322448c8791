"""Complete jobs, from names and files to an output directory. Commands call these."""
