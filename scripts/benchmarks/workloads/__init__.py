"""One module for each sub-command, with `add_arguments(parser)` and `run(args, bench) -> figures`."""
