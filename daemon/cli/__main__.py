"""Entry point of `python -m phonoprint.daemon.cli`."""

from phonoprint.daemon.cli import main

main()
