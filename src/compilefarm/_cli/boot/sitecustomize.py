"""Python imports this before the program that `compilefarm run` started. It then steps out of the program's sight."""

import importlib
import os
import sys

_folder, _, _rest = os.environ.pop("PYTHONPATH").partition(os.pathsep)
if _rest:
    os.environ["PYTHONPATH"] = _rest
sys.path.remove(_folder)
importlib.import_module("compilefarm._cli.run").attach()

# Python ignores the error if there is no other module of this name.
del sys.modules[__name__]
importlib.import_module(__name__)
