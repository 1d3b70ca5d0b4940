"""`duo-scale reproduce` as a Ray job's entry point. For any other command, use `python -m duo_scale`."""

import sys

from duo_scale.cli.main import run_as_program

if __name__ == "__main__":
    sys.argv.insert(1, "reproduce")
    run_as_program()
