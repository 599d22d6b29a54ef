"""The `kvtrie` command, which is a program inside this package."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).parent / "bin" / "kvtrie", ["kvtrie", *sys.argv[1:]])


if __name__ == "__main__":
    main()
