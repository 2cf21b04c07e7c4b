"""python -m benchmarks GROUP...

A group is a module here. Its `lines()` yields each harness.Line while all that the line needs is running.
"""

import importlib
import sys

from benchmarks import harness

print(harness.HEADING, flush=True)
for group in sys.argv[1:]:
    for line in importlib.import_module(f"benchmarks.{group}").lines():
        harness.run(line)
