"""What is wrong with the node, or with a job on it."""

from typing import Literal

from pydantic import Field

from rdmad.protocol.base import Input, Output, Page, PageQuery
from rdmad.protocol.severity import Scope, Severity


class ListedFinding(Output):
    id: str
    severity: Severity = Field(description="A failure: jobs will fail. A warning: they may be slow.")
    scope: Scope = Field(description="Only the node's failures make it unfit.")
    subject: str = Field(description="A port is `DEVICE/PORT`, and a device its name.")
    evidence: str
    fix: str
    since: float = Field(description="In seconds since 1970.")


class LeftOut(Output):
    check: str
    why: str


class FindingPage(Page[ListedFinding]):
    verdict: Literal["fit", "unfit"]
    left_out: list[LeftOut] = Field(description="Checks that could not be made.")


class FindingQuery(PageQuery):
    scope: Scope | None = Field(None, description="The node's are given at once, from the daemon's last look.")
    unadjusted: bool = Field(False, description="The config's `ignore` and `severity` do not apply.")


class Clearing(Input):
    subject: str | None = Field(None, max_length=200, description="A port, or a device with its ports. Default: all.")
