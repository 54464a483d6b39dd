"""Export to ONNX. This script takes the options of `underglass export onnx`, and runs that command."""

import sys

from underglass.cli import main

if __name__ == "__main__":
    main(["export", "onnx", *sys.argv[1:]])
