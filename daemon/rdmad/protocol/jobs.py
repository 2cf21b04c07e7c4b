"""Jobs that have used RDMA."""

from typing import Annotated, Literal

from pydantic import Field

from rdmad.protocol.base import Input, Output, PageQuery
from rdmad.protocol.usage import Peaks

JobId = Annotated[str, Field(min_length=1, max_length=300)]


class Job(Output):
    """What an operator schedules. Its figures are the sums of its holders'."""

    id: str = Field(description="slurm:ID, pbs:ID, pod:UID, container:ID or unit:NAME.")
    name: str = Field(description="A pod's NAMESPACE/NAME where the node knows it, and else its latest command.")
    user: str | None
    uid: int | None
    state: Literal["live", "ended"]
    cgroup: str
    first_seen: float = Field(description="In seconds since 1970.")
    last_seen: float
    holders: int = 0
    connections: int = 0
    qps: int = 0
    cqs: int = 0
    mrs: int = 0
    pinned_bytes: int = 0
    peak: Peaks
    refusals: int = Field(description="Its calls that were refused.")


class JobQuery(PageQuery):
    state: Literal["live", "ended"] = "live"


class ByJobId(Input):
    id: JobId
