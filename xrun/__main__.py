"""`python -m xrun` is the `xrun` command."""

import sys

from xrun.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
