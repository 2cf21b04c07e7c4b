"""Every operation of the daemon. Importing a module here declares its operations."""

from rdmad.api.operations import connections, findings, inventory, jobs, mads, memory, runs, spare_qps
from rdmad.api.operations.table import OPERATIONS, Operation

__all__ = [
    "OPERATIONS",
    "Operation",
    "connections",
    "findings",
    "inventory",
    "jobs",
    "mads",
    "memory",
    "runs",
    "spare_qps",
]
