"""The command `kernelgen`. Each subcommand is `execute` in the module of its name."""
