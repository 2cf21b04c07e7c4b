"""What has befallen a job, on one node and across many."""

import re
from typing import Literal
from urllib.parse import quote, unquote

from pydantic import Field

from rdmad.protocol.base import Output
from rdmad.protocol.incidents import Incident
from rdmad.protocol.jobs import Exit, Job, Peer

_QUOTED = "quoted:"

Verdict = Literal["failed", "suspect", "nothing_seen"]


def quoted(job_id: str) -> str:
    """ssh has a shell read its arguments once more, and srun does not. So the id must mean the same to both."""
    is_plain = re.fullmatch(r"\w[\w.:@/-]*", job_id, re.ASCII) and not job_id.startswith(_QUOTED)
    return job_id if is_plain else _QUOTED + quote(job_id, safe=":/")


def unquoted(word: str) -> str:
    return unquote(word.removeprefix(_QUOTED)) if word.startswith(_QUOTED) else word


class Story(Output):
    """A job's story on one node. A unit may be started many times, and this tells of the last with trouble."""

    verdict: Verdict = Field(description="`suspect`: something went wrong near it, and may not have harmed it.")
    summary: str
    detail: str = Field(description="What went wrong first.")
    fix: str
    first_incident: Incident | None = Field(description="Null if there is none, or a process died before it.")
    first_exit: Exit | None
    started: float = Field(description="When the time that is told of began. 0 if that is not known.")
    started_again: float | None = Field(description="When it was last started since, with no trouble seen.")
    jobs: list[Job] = Field(description="More than one if a pattern was given.")
    incidents: list[Incident] = Field(description="The first comes first.")
    incidents_left_out: int = Field(description="Those of earlier times, and those past a bound.")
    peers: list[Peer]
    unseen: list[str] = Field(description="What rdmad was blind to.")
    addresses: list[str] = Field(description="The node's IP addresses, GIDs and LIDs, as its peers would name them.")
    time: float = Field(description="The node's clock, as this was told.")


class NodeVerdict(Output):
    node: str
    verdict: Verdict | Literal["no_answer", "unknown"]
    detail: str


class Blame(Output):
    verdict: Verdict
    culprit: str | None
    detail: str
    fix: str
    nodes: list[NodeVerdict]
