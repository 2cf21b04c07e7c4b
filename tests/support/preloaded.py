"""Imported once by the process from which the tests fork `rdmad` and `rdmactl`. It does the work of their start."""

import gc
import importlib
import pkgutil

import pytest  # noqa: F401  multiprocessing imports the main script in each child.

import rdmad
from rdmad.protocol.base import Input, Output

for module in pkgutil.walk_packages(rdmad.__path__, "rdmad."):
    if module.name.rpartition(".")[2] not in ("__main__", "librdmad-run"):
        importlib.import_module(module.name)

models = [Input, Output]
for model in models:
    model.model_rebuild()
    models += model.__subclasses__()
gc.freeze()
