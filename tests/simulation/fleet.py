"""A job on many made-up nodes, with one planted fault. python -m tests.simulation.fleet [RUNS]

Only what befalls the processes is made up. Each node's real monitor classifies and keeps it, and tells its story.
"""

import errno
import heapq
import random
import sys
from collections import Counter
from ipaddress import IPv6Address

from rdmad.broker.root_link import RootLink
from rdmad.diagnosis import story
from rdmad.diagnosis.blame import Told, blame
from rdmad.diagnosis.causes.cause import Failure, Inference, Way
from rdmad.diagnosis.classifier import classify
from rdmad.monitor.monitor import Monitor
from rdmad.protocol.devices import Gid, Port
from rdmad.protocol.stories import NodeVerdict
from rdmad.protocol.traces import Pinning, QpPath, Retries, Trace
from rdmad.protocol.usage import Status
from tests.support.bench import Bench

FAULTS = ("link", "killed", "crashed", "memlock", "gid", "mtu", "cable", "vanished")
# Nothing in RDMA tells a program that gives up by itself from one that has waited too long for a peer that hangs.
DOUBTFUL_FAULTS = ("exception", "hang")
UCX_AND_NCCL = (18, 20)  # Their default timeouts.
START, FAULT_SECONDS = 1.8e9, 1000
STATUS = Status.model_construct(tracing="on", tracing_gaps=[], simulated=True)
FAILED, SIGABRT, SIGKILL, SIGSEGV, SIGTERM = 1 << 8, 6, 9, 11, 15


def gid_of(node):
    return IPv6Address(f"::ffff:10.0.{node // 256}.{node % 256}")


def port_of(node):
    gids = [Gid(index=1, address=gid_of(node), type="roce_v2")]
    return Port(number=1, state="active", link_layer="ethernet", mtu=4096, gids=gids)


class Run:
    """Each node talks to its neighbours in a ring, and perhaps in a tree. It times out against a silent one."""

    def __init__(self, seed, count=64, timeouts=UCX_AND_NCCL, faults=FAULTS):
        self.random = choose = random.Random(seed)
        self.count, self.fault, self.culprit = count, faults[seed % len(faults)], choose.randrange(count)
        self.timeout, self.is_preloaded = choose.choice(timeouts), choose.random() < 0.5
        self.launcher = choose.choice([None, SIGTERM, SIGKILL])
        links = [(node, (node + 1) % count) for node in range(count)]
        links += [(node, node // 2) for node in range(1, count)] * (choose.random() < 0.5)
        self.peers = [set() for _ in range(count)]
        for one, other in links:
            self.peers[one].add(other)
            self.peers[other].add(one)
        self.seen = [[] for _ in range(count)]  # Times, each with what its node is told then.
        self._agenda, self._ended = [], set()
        self._add_noise(choose.randrange(count))
        self._plant(FAULT_SECONDS if self.fault not in ("gid", "mtu") else 5, self.culprit)
        while self._agenda:
            at, _, action, arguments = heapq.heappop(self._agenda)
            if arguments[0] not in self._ended:
                action(at, *arguments)

    def _add_noise(self, node):
        """What the job outlives: a library's try, another job's failure on a shared port, or a link's drop."""
        kind, at = self.random.random(), self.random.uniform(2, FAULT_SECONDS - 200)
        if kind < 0.2:
            self.seen[node].append((2, {"call": "ibv_reg_mr", "errno": errno.EFAULT}, Way(), None))
        elif kind < 0.4 and self.fault not in ("gid", "mtu"):
            facts = {"call": "ibv_poll_cq", "status": 12, "path": self.path(node, None)}
            self.seen[node].append((at, facts, Way(), Inference("A counter of a shared port rose.")))
        elif kind < 0.5 and self.fault not in ("gid", "mtu"):
            self._drop(at, node)

    def _later(self, at, action, *arguments):
        heapq.heappush(self._agenda, (at, self.random.random(), action, arguments))

    def path(self, node, peer):
        is_odd = self.fault == "mtu" and node == self.culprit
        return QpPath(
            port=1, gid_index=1, peer_gid=None if peer is None else gid_of(peer), mtu=1024 if is_odd else 4096
        )

    def _drop(self, at, node):
        facts = {"call": "ibv_poll_cq", "status": 5, "path": QpPath(port=1)}
        self.seen[node].append(
            (at + self.random.uniform(0.1, 1.1), facts, Way(is_down=True), Inference("It went down."))
        )

    def _plant(self, at, node):
        if self.fault == "link":
            self._drop(at, node)
        if self.fault in ("link", "cable"):
            for peer in self.peers[node]:
                self._time_out(at, node, peer)
        if self.fault in ("link", "cable", "vanished"):
            self._fall_silent(at, node)
        if self.fault == "vanished":
            self._ended.add(node)
        if self.fault == "memlock":
            pinning = Pinning(size_bytes=1 << 20, needed_bytes=1 << 20, limit_bytes=0)
            self.seen[node].append((at, {"call": "ibv_reg_mr", "errno": errno.ENOMEM, "pinning": pinning}, Way(), None))
        if self.fault == "gid":
            path = self.path(node, min(self.peers[node])).model_copy(update={"gid_index": 7})
            facts = {"call": "ibv_modify_qp", "errno": errno.ENODATA, "path": path}
            self.seen[node].append((at, facts, Way(port_of(node)), None))
        if self.fault == "mtu":
            for peer in self.peers[node]:
                self._later(at + self.random.uniform(0, 0.1), self._fail, peer, node, 9)
        for other in set(range(self.count)) - {node} if self.fault == "hang" else ():
            self._later(at + 600 + self.random.uniform(0, 3), self._end, other, SIGABRT)
        ends = {"killed": SIGKILL, "crashed": SIGSEGV, "memlock": FAILED, "gid": FAILED, "exception": FAILED}
        if self.fault in ends:
            self._later(at + self.random.uniform(0.01, 0.5), self._end, node, ends[self.fault])

    def _time_out(self, silent_at, node, peer):
        """An adapter may take longer than it was told to."""
        seconds = 7 * 4.096e-6 * 2**self.timeout * self.random.uniform(1, 1.3)
        self._later(silent_at + seconds, self._fail, node, peer, 12)

    def _fall_silent(self, at, node):
        for peer in self.peers[node]:
            self._time_out(at, peer, node)

    def _fail(self, at, node, peer, status):
        ends_at = at + self.random.expovariate(1)
        facts = {"call": "ibv_poll_cq", "status": status, "path": self.path(node, peer if self.is_preloaded else None)}
        read_at = min(ends_at + 0.1, at + self.random.uniform(0, 5))
        inference = None if self.is_preloaded else Inference("A counter rose.", certain=True)
        self.seen[node].append((at if self.is_preloaded else read_at, facts, Way(), inference))
        self._later(ends_at, self._end, node, self.random.choice([FAILED, SIGABRT]))

    def _end(self, at, node, wait_status):
        if self.launcher and not self._ended - ({self.culprit} if self.fault == "vanished" else set()):
            # Open MPI asks within a second. Slurm's KillWait is 30 s.
            seconds = self.random.uniform(0.2, 1) if self.launcher == SIGTERM else self.random.uniform(2, 32)
            for other in range(self.count):
                self._later(at + seconds + self.random.uniform(0, 0.3), self._end, other, self.launcher)
        self._ended.add(node)
        self.seen[node].append((at, {"call": "exit", "wait_status": wait_status}, Way(), None))
        self._fall_silent(at, node)

    def _answer(self, broker, node):
        if self.fault == "vanished" and node == self.culprit:
            return NodeVerdict(node=f"n{node}", verdict="no_answer", detail="")
        ahead_seconds = self.random.uniform(-5, 5)
        broker.books.events.taps.clear()
        device, *_ = broker.devices.by_id.values()
        device.set_port(port_of(node))
        monitor = Monitor(broker, RootLink(broker.books), None)

        def trace(at, **facts):
            who = {"pid": 1 << 22, "uid": 7, "command": "train", "vouched_cgroups": ["/slurm/job_1"]}
            return Trace(time=START + at + ahead_seconds, device=device.name, **who, **facts)

        monitor.add(trace(0, call="ibv_open_device"))
        for peer in self.peers[node]:
            monitor.add(trace(1, call="ibv_modify_qp", path=self.path(node, peer)))
        monitor.add(trace(1, call="ibv_modify_qp", retries=Retries(timeout=self.timeout, retry_cnt=7)))
        for at, facts, way, inference in sorted(self.seen[node], key=lambda each: each[0]):
            if inference:
                found = classify(Failure(trace(at, **facts), way=way, inference=inference))
                monitor.incidents.add(trace(at, **facts), "slurm:1", found, simulated=True)
            else:
                monitor.add(trace(at, **facts), way)
        incidents = [kept.item for kept in monitor.incidents.of_job("slurm:1")]
        told = story.tell(
            monitor.jobs.named("slurm:1"), incidents, list(monitor.peers.of_job("slurm:1")), STATUS, [], [], 0
        )
        # The answer takes a while to come, and so makes its clock seem behind.
        return Told(told, ahead_seconds - self.random.uniform(0, 0.3))

    def answers(self):
        broker = Bench().broker
        return {f"n{node}": self._answer(broker, node) for node in range(self.count)}


def outcomes(seeds, **options):
    """How often it was right, wrong, and named nobody; by the fault."""
    found = Counter()
    for seed in seeds:
        run = Run(seed, **options)
        named = blame(run.answers()).culprit
        found[
            "right" if named == f"n{run.culprit}" else f"wrong with seed {seed}" if named else "nobody", run.fault
        ] += 1
    return found


if __name__ == "__main__":
    for options in ({}, {"timeouts": (14,)}, {"faults": DOUBTFUL_FAULTS}):
        print(options, sorted(outcomes(range(int(sys.argv[1]) if sys.argv[1:] else 1000), **options).items()))
