"""What has gone wrong, for a job or for the node."""

from typing import Literal

from pydantic import Field

from rdmad.protocol.base import Output, PageQuery
from rdmad.protocol.jobs import JobId

Kind = Literal["refused", "setup_failed", "transfer_failed", "node"]
Side = Literal["here", "peer", "either"]


class Incident(Output):
    """One thing that went wrong, with its repeats in the same process."""

    time: float = Field(description="Of the latest repeat, in seconds since 1970.")
    first_time: float
    kind: Kind = "refused"
    cause: str = Field(description="Such as memlock, cgroup_limit or quota_bytes; or unknown.")
    certain: bool = Field(True, description="The job's own call shows the cause, which is not merely inferred.")
    count: int
    pid: int | None = Field(description="Null: several processes, which failed too fast to be told apart.")
    command: str | None
    user: str | None
    uid: int | None
    job: str | None
    cgroup: str | None
    device: str | None
    port: int | None = None
    peer: str | None = Field(None, description="The other end's IP address or GID, or `LID n`.")
    side: Side = Field("here", description="Where the fault lies: on this node, on the peer's, or on either.")
    simulated: bool
    call: str | None = Field(description="Such as ibv_reg_mr.")
    errno: str | None = Field(description="Such as ENOMEM.")
    size_bytes: int | None = Field(description="The memory that it asked to pin.")
    limit: str | None = Field(description="The limit that it met, such as memlock, hca_object or max_qp_wr.")
    limit_value: int | None
    limit_used: int | None = Field(description="How much of that was in use at that moment.")
    handled: bool = Field(description="The program went on, with smaller queues, a second try or another way.")
    detail: str
    fix: str

    @classmethod
    def without_call(cls, time: float, kind: Kind, cause: str, detail: str, fix: str, **more: object) -> "Incident":
        absent = {name: None for name, each in cls.model_fields.items() if each.is_required()}
        facts = {"time": time, "first_time": time, "kind": kind, "cause": cause, "detail": detail, "fix": fix}
        return cls.model_validate(absent | facts | {"count": 1, "handled": False, "simulated": False} | more)


class RefusedCall(Incident):
    """An incident of the kind `refused`: a verbs call that failed for want of something."""

    uid: int
    call: str = Field(description="Such as ibv_reg_mr.")
    errno: str = Field(description="Such as ENOMEM.")


class IncidentQuery(PageQuery):
    job: JobId | None = None
    since: float = Field(0, allow_inf_nan=False, description="Only those with a repeat from this time on.")
