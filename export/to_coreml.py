"""Export to Core ML. This script takes the options of `underglass export coreml`, and runs that command."""

import sys

from underglass.cli import main

if __name__ == "__main__":
    main(["export", "coreml", *sys.argv[1:]])
