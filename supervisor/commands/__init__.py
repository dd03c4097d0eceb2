"""The subcommands of `python -m supervisor`: a module each, with `main(argv) -> int`."""
