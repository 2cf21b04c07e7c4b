"""How bad a finding is, and whose. These stand apart from the models, which `rdmactl health` does not load."""

from typing import Literal

Severity = Literal["failure", "warning"]
Scope = Literal["node", "job"]
