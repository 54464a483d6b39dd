"""Export to TFLite. This script takes the options of `underglass export tflite`, and runs that command."""

import sys

from underglass.cli import main

if __name__ == "__main__":
    main(["export", "tflite", *sys.argv[1:]])
