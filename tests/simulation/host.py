"""The processes of a simulated host, in place of /proc, pidfds and lifelines."""

import asyncio
from unittest import mock

from rdmad.broker.records import Client
from rdmad.broker.storage import start
from rdmad.host.cgroups import Place
from rdmad.host.process import Facts

JOBS = 40
UNLIMITED_UID = 1000


class Host:
    """Every fourth process is under no quota. The others are root's, each in a Slurm job."""

    def __init__(self):
        self.broker = None
        self.ended_clients = set()
        self._generations = {}  # How many processes have had each pid before this one.
        self._clients_made = 0

    def facts(self, pid):
        started = 1 + self._generations.get(pid, 0)
        if pid % 4 == 0:
            return Facts(uid=UNLIMITED_UID, started=started)
        cgroup = (f"/system.slice/slurmstepd.scope/job_{pid % JOBS}/step_0",)
        return Facts(uid=0, place=Place(cgroup, cgroup), started=started)

    def holder(self, name):
        books = self.broker.books
        if isinstance(name, str):
            return books.holder(name)
        if not (holder := books.holders.get(f"pid:{name}")):
            books.learn(holder := books.holder(f"pid:{name}", name), self.facts(name))
        return holder

    def client(self, holder):
        if holder.pid and not holder.clients:
            self._clients_made += 1
            self._attach(holder, str(self._clients_made))
        return next(iter(holder.clients.values()), None)

    def _attach(self, holder, client_id):
        client = Client(holder, client_id)
        if client_id not in self.ended_clients:
            holder.clients[client_id] = client
        return client

    def end_process(self, pid):
        """Another takes its pid at once."""
        self._generations[pid] = self._generations.get(pid, 0) + 1

    def start_daemon(self, broker, stored):
        self.broker = broker
        processes = mock.Mock(adopt=lambda pid, uid, facts: self.holder(pid))
        with mock.patch.object(start, "read_facts_as", lambda uid, pid: self.facts(pid)):
            asyncio.run(start.restore_all(broker, processes, mock.Mock(adopt=self._attach), stored))
