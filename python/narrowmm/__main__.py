"""`python -m narrowmm`, and the `narrowmm` command."""

import sys

from ._cli import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())
