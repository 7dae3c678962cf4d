"""The tests name this module in COMPILEFARM_TRUST, since it asks for the process's id."""

import os


def sign(log="tracers"):
    """Leave this process's id in a file, to show who traced a function."""
    with open(log, "a") as file:
        print(os.getpid(), file=file)
