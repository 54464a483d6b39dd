"""Run the command line as `python -m underglass`."""

from .cli import main

main()
