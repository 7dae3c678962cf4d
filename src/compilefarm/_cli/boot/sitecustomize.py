"""Python imports this before the program that `compilefarm run` started. It then steps out of the program's sight."""

import importlib
import os
import sys

_folder, _path, _order = os.path.dirname(__file__), os.environ.pop("PYTHONPATH"), os.environ.pop("_COMPILEFARM_RUN", "")
_rest = os.pathsep.join(folder for folder in _path.split(os.pathsep) if folder != _folder)
if _rest:
    os.environ["PYTHONPATH"] = _rest
sys.path[:] = [folder for folder in sys.path if folder != _folder]
if _order.endswith(" " + sys.prefix):  # The program may have started another Python, which lacks compilefarm.
    importlib.import_module("compilefarm._cli.run").attach(_order, _path)

# Python ignores the error if there is no other module of this name.
del sys.modules[__name__]
importlib.import_module(__name__)
