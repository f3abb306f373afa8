"""`python -m kernelgen`, which is the command `kernelgen`."""

from kernelgen._tools.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
