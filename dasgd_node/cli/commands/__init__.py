"""One module a command, each with a docstring, `configure(parser)` and `run(arguments)`."""
