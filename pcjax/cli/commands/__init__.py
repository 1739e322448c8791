"""One module per command, with `add_flags(parser)` and `run_command(args)`."""
