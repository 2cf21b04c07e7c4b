"""`doctor --job --nodes`: gathers a job's stories through the site's own remote shell."""

import json
import math
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ClusterShell.Event import EventHandler
from ClusterShell.NodeSet import NodeSet, NodeSetException
from ClusterShell.NodeUtils import GroupResolverError, GroupSourceError
from ClusterShell.Task import task_self
from rich.text import Text

from rdmad.cli.doctor.story import opening
from rdmad.diagnosis.blame import Answer, Told
from rdmad.protocol.stories import Blame, NodeVerdict, Story, quoted

DEFAULT_VIA = "ssh -o BatchMode=yes -o ConnectTimeout=10 {node}"
MAX_NODES = 4096
MAX_AT_ONCE = 64
ANSWER_SECONDS = 120
MAX_ANSWER_BYTES = 1 << 20
MAX_ERROR_BYTES = 1000
GROUPS_FOR_PEOPLE = 20

# ClusterShell would take in a line of any length, and is slow with many. So a banner's first line is kept, and the
# answer is joined, but for its first line: when that comes tells the time there.
_LIMITER = f"stdbuf --output=0 head -c {MAX_ANSWER_BYTES} | " + r"{ sed -un -e '/^{/{p;q}' -e 1p; tr -d '\n'; }"
_NODE_NAME = re.compile(r"\w[\w.:@-]{0,252}", re.ASCII)


def node_names(text: str) -> list[str]:
    """Raises ValueError. Its size is judged before it is spelt out."""
    ranges = re.findall(r"([0-9]+)-([0-9]+)", " ".join(re.findall(r"\[[^]]*", text)))
    try:
        nodes = None if any(int(last) - int(first) >= MAX_NODES for first, last in ranges) else NodeSet(text)
    except (NodeSetException, GroupResolverError, GroupSourceError) as error:
        raise ValueError(f"--nodes should be like gpu[01-64]: {error}") from None
    if not nodes or len(nodes) > MAX_NODES:
        raise ValueError(f"--nodes should name from 1 to {MAX_NODES} nodes")
    for name in (each for each in nodes if not _NODE_NAME.fullmatch(each)):
        raise ValueError(f"--nodes: {name} is no host's name")
    return list(nodes)


def remote_command(via: str, node: str, job_id: str) -> list[str]:
    shell = (each.replace("{node}", node) for each in shlex.split(via))
    return [*shell, "rdmactl", "doctor", "--job", quoted(job_id), "--json"]


class _Listener(EventHandler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[tuple[str, str], list[bytes]] = defaultdict(list)
        self.heard_at: dict[str, float] = {}

    def ev_read(self, worker: Any, node: str, sname: str, msg: bytes) -> None:
        self.lines[node, sname].append(msg)
        if sname == "stdout" and msg.startswith(b"{"):
            self.heard_at.setdefault(node, time.time())


def _answer(node: str, output: bytes, complaint: bytes, heard_at: float) -> Answer:
    """A login may print a banner first."""
    try:
        document = json.loads(output[output.index(b"\n{") :], parse_constant=int)
        if "error" in document:
            verdict = "nothing_seen" if document.get("verdict") == "nothing_seen" else "unknown"
            return NodeVerdict.model_validate({"node": node, "verdict": verdict, "detail": document["error"]})
        story = Story.model_validate(document)
        if math.isfinite(story.time):
            return Told(story, story.time - heard_at)
    except (ValueError, RecursionError):
        pass
    if output.strip():
        return NodeVerdict(node=node, verdict="unknown", detail="Its answer is no story. Is its rdmad of this release?")
    why = complaint.decode(errors="replace").strip() or f"It said nothing, or not within {ANSWER_SECONDS} s."
    return NodeVerdict(node=node, verdict="no_answer", detail=why)


def gather(nodes: list[str], via: str, job_id: str) -> dict[str, Answer]:
    if "{node}" not in via:
        raise ValueError("--via should have {node} in it, as in: ssh {node}")
    task, listener = task_self(), _Listener()
    task.set_info("fanout", MAX_AT_ONCE)
    for name in ("stdout_msgtree", "stderr_msgtree"):
        task.set_default(name, False)
    for node in nodes:
        command = shlex.join(["timeout", "--kill-after=1", str(ANSWER_SECONDS), *remote_command(via, node, job_id)])
        bounded = f"{{ {command} 2>&1 >&3 | tail -c {MAX_ERROR_BYTES} >&2; }} 3>&1 | {_LIMITER}"
        task.shell(bounded, key=node, handler=listener, stderr=True, stdin=False, timeout=ANSWER_SECONDS + 5)
    task.run()
    return {
        node: _answer(
            node,
            b"\n".join([b"", *listener.lines.pop((node, "stdout"), [])]),
            b" ".join(listener.lines[node, "stderr"]),
            listener.heard_at.get(node, 0),
        )
        for node in nodes
    }


def for_people(job_id: str, found: Blame) -> Iterator[Text | str]:
    culprit = f"the node at fault is {found.culprit}" if found.culprit else "the evidence singles out no node"
    yield from opening(found.verdict, f"Job {job_id}: {culprit}.", found.detail, found.fix)
    groups: dict[tuple[bool, str, str], list[str]] = defaultdict(list)
    for each in found.nodes:
        groups[each.node != found.culprit, each.verdict, each.detail].append(each.node)
    for (_, verdict, detail), names in sorted(groups.items())[:GROUPS_FOR_PEOPLE]:
        yield f"{NodeSet.fromlist(names)} {verdict}: {detail}"
    if len(groups) > GROUPS_FOR_PEOPLE:
        yield "More are not shown. Use --json for all."
