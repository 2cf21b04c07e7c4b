"""After a restart: keeps the connections of holders and clients that live, and drops the rest."""

import asyncio
import functools
import logging

from rdmad.broker.broker import Broker
from rdmad.broker.clients import Clients
from rdmad.broker.processes import Processes, read_facts_as
from rdmad.broker.records import Holder
from rdmad.broker.storage.journal import Journal, Stored
from rdmad.broker.storage.restore import restore
from rdmad.broker.storage.rows import ROW

ROWS_BETWEEN_PAUSES = 1000

log = logging.getLogger(__name__)


def load(broker: Broker, stored: Stored) -> Journal:
    """From now on, changes are stored. New serials follow the old, so that order of age is kept."""
    broker.books.last_serial = max(broker.books.last_serial, stored.connections[-1][0] if stored.connections else 0)
    journal = Journal(broker.books, stored.database)
    broker.books.flush = journal.flush
    return journal


async def restore_all(broker: Broker, processes: Processes, clients: Clients, stored: Stored) -> None:
    books = broker.books
    holders: dict[tuple[str, int | None], Holder | None] = {}
    adopt_client = functools.cache(clients.adopt)
    dead: list[tuple[int]] = []
    for count, (serial, text, client_id) in enumerate(stored.connections, 1):
        row = ROW.validate_json(text)
        name, pid = row["holder"]["name"], row["holder"]["pid"]
        uid, started = row["holder"]["uid"], row["holder"]["started"]
        who = (name, started)
        if pid is None:
            holders[who] = books.holder(name)
        elif who not in holders:
            facts = await asyncio.to_thread(read_facts_as, uid or 0, pid)
            # The start time tells a process from a later one with the same pid.
            holders[who] = processes.adopt(pid, uid or 0, facts) if started and facts.started == started else None
        holder = holders[who] if books.holders.get(name) is holders[who] else None
        client = adopt_client(holder, client_id) if holder and client_id else None
        if holder and not (client and client.has_ended):
            restore(broker, holder, serial, row, stored.port_downs, client)
        else:
            dead.append((serial,))
        if count % ROWS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
    books.dead_rows += dead
    clients.remove_stale_files()
    if stored.connections:
        log.info(
            "restored %d connections, and dropped %d of dead holders", len(stored.connections) - len(dead), len(dead)
        )
    stored.connections.clear()
    books.store()
