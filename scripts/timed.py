"""Runs a script as it is, and writes to stderr how long it took after its imports, and its peak memory.

Usage: timed.py SCRIPT
"""

import ast
import resource
import runpy
import sys
import time
from pathlib import Path

del sys.argv[0]
statements = ast.parse(Path(sys.argv[0]).read_text()).body
last = max(place for place, statement in enumerate(statements) if isinstance(statement, ast.Import | ast.ImportFrom))
exec(compile(ast.Module(statements[: last + 1], []), sys.argv[0], "exec"), {})
started = time.perf_counter()
runpy.run_path(sys.argv[0], run_name="__main__")
print("timed:", time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=sys.stderr)
