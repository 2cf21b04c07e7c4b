"""python -m benchmarks GROUP...

A group is a module here. Its `lines()` yields each harness.Line while all that the line needs is running.
"""

import importlib
import resource
import sys

from benchmarks import harness

# Some lines hold thousands of sockets.
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
print(harness.HEADING, flush=True)
for group in sys.argv[1:]:
    for line in importlib.import_module(f"benchmarks.{group}").lines():
        harness.run(line)
