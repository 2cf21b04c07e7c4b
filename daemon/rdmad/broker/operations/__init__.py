"""Every operation of the daemon. Importing a module here declares its operations."""

from rdmad.broker.operations import connections, inventory, mads, memory
from rdmad.broker.operations.table import OPERATIONS, Caller, Operation

__all__ = ["OPERATIONS", "Caller", "Operation", "connections", "inventory", "mads", "memory"]
