"""Jobs that have used RDMA."""

from typing import Annotated, Literal

from pydantic import Field

from rdmad.protocol.base import Input, Output, PageQuery
from rdmad.protocol.usage import Peaks

JobId = Annotated[str, Field(min_length=1, max_length=300)]
NO_PEAKS = Peaks.model_validate(dict.fromkeys(Peaks.model_fields, 0))


class Exit(Output):
    """How a process that had used RDMA has ended, other than with status 0."""

    time: float
    pid: int
    uid: int
    command: str | None
    signal: str | None = Field(description="Such as SIGKILL.")
    status: int | None


class Peer(Output):
    """A job's QPs that were connected from one GID or LID to another, with one MTU."""

    job: str
    uid: int
    device: str
    port: int
    gid_index: int | None
    gid_type: str | None
    address: str | None = Field(description="Its own IP address or GID, or `LID n`.")
    peer: str | None = Field(description="The other end's. Null: the peers past a bound, summed.")
    mtu: int | None
    timeout: int | None = Field(
        ge=0, le=31, description="As ibv_modify_qp takes it: a try lasts 4.096 µs times 2 to this power."
    )
    retry_cnt: int | None = Field(ge=0, le=7)
    qps: int
    first_time: float
    time: float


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
    connected_qps: int = Field(0, description="All that it has connected, however briefly.")
    starts: list[float] = Field([], description="The latest times at which it opened a device while it had none open.")
    first_exit: Exit | None = Field(None, description="Of the latest start that had one.")
    last_good_end: float | None = Field(
        None, description="When a process that had used RDMA last exited with status 0."
    )
    traced: bool = Field(False, description="The tracer has seen it.")
    preloaded: bool = Field(False, description="It has been under `rdmactl run`.")


def new_job(job_id: str, at: float) -> Job:
    """Live, and nobody's yet."""
    return Job(
        id=job_id,
        name="",
        user=None,
        uid=None,
        state="live",
        cgroup="",
        first_seen=at,
        last_seen=at,
        peak=NO_PEAKS,
        refusals=0,
    )


class JobQuery(PageQuery):
    state: Literal["live", "ended"] = "live"


class ByJobId(Input):
    id: JobId
