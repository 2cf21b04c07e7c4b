"""Whom each job has connected to, summed by path."""

from collections.abc import Iterable

from rdmad.monitor.history import MAX_AGE_SECONDS, History, Kept
from rdmad.monitor.jobs import Jobs
from rdmad.protocol.devices import Port
from rdmad.protocol.jobs import Peer
from rdmad.protocol.traces import Retries, Trace, address_text
from rdmad.runtime.fair_table import FairTable

MAX_PEERS = 8000
MAX_PEERS_OF_ONE_JOB = 256

Key = tuple[object, ...]


def _key(peer: Peer) -> Key:
    return peer.uid, peer.device, peer.port, peer.address, peer.peer, peer.mtu


class Peers:
    def __init__(self, history: History, jobs: Jobs) -> None:
        self._history, self._jobs = history, jobs
        self._table: FairTable[int, Kept[Peer]] = FairTable(MAX_PEERS)
        self._by_job: dict[str, dict[Key, Kept[Peer]]] = {}

    def restore(self) -> None:
        self._table, self._by_job = FairTable(MAX_PEERS), {}
        for kept in self._history.loaded(Peer):
            if earlier := self._by_job.get(kept.item.job, {}).get(_key(kept.item)):
                self._forget(self._table.pop(earlier.serial))
            self._enter(kept)

    def of_job(self, job_id: str) -> Iterable[Peer]:
        return (kept.item for kept in self._by_job.get(job_id, {}).values())

    def on_port(self, job_id: str, port: tuple[str, int]) -> list[Peer]:
        """Since the job's last start."""
        since = self._jobs.last_start(job_id)
        return [each for each in self.of_job(job_id) if (each.device, each.port) == port and each.time >= since]

    def add(self, job_id: str, trace: Trace, port: Port | None, retries: Retries | None) -> None:
        if not (path := trace.path):
            return
        gid = next((each for each in port.gids if each.index == path.gid_index), None) if port else None
        peer = Peer(
            job=job_id,
            uid=trace.uid,
            device=trace.device or "",
            port=path.port or 0,
            gid_index=path.gid_index,
            gid_type=gid and gid.type,
            address=address_text(gid.address if gid else None, port.lid if port else 0),
            peer=path.peer,
            mtu=path.mtu,
            timeout=retries and retries.timeout,
            retry_cnt=retries and retries.retry_cnt,
            qps=trace.count,
            first_time=trace.time,
            time=trace.time,
        )
        rows = self._by_job.get(job_id, {})
        if _key(peer) not in rows and len(rows) >= MAX_PEERS_OF_ONE_JOB:
            peer = peer.model_copy(update=dict.fromkeys(("peer", "mtu", "address", "gid_index", "gid_type")))
        if kept := rows.get(_key(peer)):
            first_time = kept.item.first_time if kept.item.time >= self._jobs.last_start(job_id) else peer.time
            later = {"qps": kept.item.qps + peer.qps, "first_time": first_time, "time": peer.time}
            kept.item = kept.item.model_copy(update=later)
        else:
            kept = Kept(self._history.next_serial(), peer)
        self._history.save(kept)
        self._enter(kept)

    def set_retries(self, job_id: str, trace: Trace, retries: Retries) -> None:
        """The call that sets them does not name the peer, so they go to all of the job's paths on that device."""
        for kept in self._by_job.get(job_id, {}).values():
            peer = kept.item
            is_other = (peer.timeout, peer.retry_cnt) != (retries.timeout, retries.retry_cnt)
            if (peer.uid, peer.device) == (trace.uid, trace.device) and is_other:
                kept.item = peer.model_copy(update=dict(retries))
                self._history.save(kept)

    def _enter(self, kept: Kept[Peer]) -> None:
        self._by_job.setdefault(kept.item.job, {})[_key(kept.item)] = kept
        if evicted := self._table.put(kept.item.uid, kept.serial, kept):
            self._forget(evicted)

    def _forget(self, kept: Kept[Peer]) -> None:
        del (rows := self._by_job[kept.item.job])[_key(kept.item)]
        if not rows:
            del self._by_job[kept.item.job]
        self._history.delete(kept)

    def expire(self, now: float) -> None:
        for kept in [each for each in self._table.values() if each.item.time < now - MAX_AGE_SECONDS]:
            self._forget(self._table.pop(kept.serial))
