"""What users call."""

import sys

from .import_hook import KeepOurModules

sys.meta_path.insert(0, KeepOurModules())
