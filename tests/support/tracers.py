"""The tests name this module in COMPILEFARM_TRUST, so that a traced function can ask what no key can see."""

import os
import subprocess
import time


def sign(log="tracers", number=None):
    """Leave this process's id, or another number, in a file, to show who traced a function."""
    with open(log, "a") as file:
        print(number or os.getpid(), file=file)


def pid():
    return os.getpid()


def now():
    return time.time_ns() % 1_000_003


def start(*command):
    subprocess.Popen(command)


def exists(path):
    return os.path.exists(path)


def signers(log="tracers"):
    try:
        with open(log) as file:
            return [int(line) for line in file]
    except FileNotFoundError:
        return []
