import asyncio
import contextlib
import os
import random
import resource
import signal
import sqlite3
import subprocess
import threading
from pathlib import Path

import pytest

import rdmad
from rdmad.host.sysfs import boot_id
from tests.support.bench import Bench
from tests.support.daemon import BIN, Varlink, device, eventually, hold
from tests.support.pairs import exchange, pair, path_of, until

KILLS = int(os.environ.get("KILLS", "4"))
SMALL = 'pool.reserve = "2MiB"\n'
HARMS = {
    "newer": "PRAGMA user_version = 99",
    "row": "UPDATE connections SET json = '[1]'",
    "shared blocks": "INSERT INTO connections SELECT serial + 1, json, client FROM connections",
}


def restart(daemon):
    daemon.kill()
    daemon.start()


def connections(daemon):
    found, cursor = [], "0"
    while cursor:
        page = daemon.get(f"/v1/connections?limit=1000&cursor={cursor}")
        found += page["items"]
        cursor = page["next"]
    return found


def books_of(daemon):
    return contextlib.closing(sqlite3.connect(daemon.folder / "books.sqlite3", isolation_level=None))


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_live_holders_keep_everything_and_dead_ones_nothing(start_daemon, stop):
    daemon = start_daemon(device(ports=2) + device("down", "rxe"))
    line = daemon.varlink()
    daemon.fault("sim0", "fail_create")
    daemon.open(device="sim0", holder="web", peer="127.0.0.1")
    daemon.open(device="absent")
    line.call("Open", will_confirm=True, device="sim0")
    line.call("Confirm", id=line.call("Open", will_confirm=True, device="down", pooled=False)["id"])
    line.call("Close", id=line.call("Open")["id"])
    daemon.fault("down", "port_down")
    daemon.fault("down", "port_up")
    before, pool = connections(daemon), daemon.get("/v1/pool")
    assert [each["state"] for each in before] == ["active", "active", "offered", "interrupted"]
    daemon.open(ttl_seconds=0.5)
    with hold(daemon, 3) as doomed:
        doomed.stdout.readline()
        daemon.process.send_signal(stop)
        daemon.process.wait()
        doomed.kill()
    daemon.start()
    eventually(lambda: connections(daemon) == before)
    assert [daemon.get("/v1/pool")[key] for key in ("used_bytes", "slabs")] == [pool["used_bytes"], pool["slabs"]]
    newer = daemon.varlink().call("Open", device="sim0")
    assert newer["extents"][0] == before[2]["extents"][0] | {"offset": 1 << 20}
    assert connections(daemon) == [*before, newer]


def test_a_reused_pid_inherits_nothing(start_daemon):
    daemon = start_daemon(SMALL)
    daemon.varlink().call("Open")
    daemon.kill()
    with books_of(daemon) as books:
        books.execute("UPDATE connections SET json = CAST(json_set(CAST(json AS TEXT), '$.holder.started', 1) AS BLOB)")
    daemon.start()
    assert "dropped 1 of dead holders" in daemon.log
    assert daemon.is_empty()


def test_books_of_format_1_open_whole(start_daemon):
    daemon = start_daemon(SMALL + device())
    daemon.kill()
    for part in daemon.folder.glob("books.sqlite3*"):
        part.unlink()
    script = (Path(__file__).parents[1] / "data/books-format-1.sql").read_text()
    with books_of(daemon) as books:
        books.executescript(script.replace("$BOOT", boot_id()).replace("$DEVICE", device_id_of_a_fresh_sim0()))
    daemon.start()
    shrunk, on_tcp = connections(daemon)
    assert (shrunk["id"], shrunk["holder"], shrunk["device"], shrunk["send_wr"]) == ("ab-2", "web", "sim0", 32)
    assert shrunk["extents"] == [{"slab": "ab-s3", "offset": 8192, "blocks": 128}]
    assert (on_tcp["transport"], on_tcp["reason"]) == ("tcp", "no_device")


def device_id_of_a_fresh_sim0():
    return Bench(device()).simulator.devices["sim0"].id


@pytest.mark.parametrize("harm", ["garbage", *HARMS])
def test_a_damaged_or_newer_database_is_set_aside_untouched(start_daemon, harm):
    daemon = start_daemon(SMALL)
    daemon.open()
    daemon.process.terminate()
    daemon.process.wait()
    path = daemon.folder / "books.sqlite3"
    if harm == "garbage":
        path.write_bytes(b"not a database" * 1000)
    else:
        with books_of(daemon) as books:
            books.execute(HARMS[harm])
    harmed = path.read_bytes()
    daemon.start()
    (aside,) = daemon.folder.glob("books.sqlite3.set-aside-*[0-9]")
    assert aside.read_bytes() == harmed
    assert aside.name in daemon.log
    assert ("version 99" if harm == "newer" else "damaged") in daemon.log
    assert daemon.is_empty()


@pytest.mark.parametrize("shared", ["socket", "state"])
def test_a_second_daemon_refuses_to_start(start_daemon, tmp_path, shared):
    daemon = start_daemon(SMALL)
    socket, state = (daemon.socket, tmp_path) if shared == "socket" else (daemon.folder / "other.sock", daemon.folder)
    command = [BIN / "rdmad", "--simulate", "--listen", "127.0.0.1:0", "--socket", socket, "--state-dir", state]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, "another rdmad is using" in done.stderr) == (1, True)
    assert daemon.varlink().call("Open")


def test_a_disk_that_takes_no_more_gives_a_clear_error_and_leaks_nothing(start_daemon):
    daemon = start_daemon(SMALL)
    kept = daemon.open()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    for _ in range(20):
        response = daemon.request("POST", "/v1/connections")
        assert (response.status, "books cannot be stored" in response.body["detail"]) == (503, True)
    with contextlib.closing(Varlink(daemon.socket)) as line:
        assert "books cannot be stored" in line.ask("OpenMany", count=3)["parameters"]["detail"]
    assert (connections(daemon), daemon.metric("rdmad_storage_failing")) == ([kept], 1)
    daemon.close(kept)
    assert daemon.is_empty()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    later = daemon.open()
    restart(daemon)
    assert connections(daemon) == [later]


@pytest.mark.timeout(60 + 10 * KILLS)
def test_a_kill_under_load_loses_no_acknowledged_grant_and_gives_no_block_twice(start_daemon):
    daemon = start_daemon(SMALL + device())
    rng, held, closed = random.Random(7), {}, set()
    for _ in range(KILLS):
        in_doubt = None
        killer = threading.Timer(rng.uniform(0, 0.15), daemon.process.kill)
        with contextlib.closing(Varlink(daemon.socket)) as line, contextlib.suppress(EOFError, OSError):
            while True:
                in_doubt = None
                if rng.random() < len(held) / 200:
                    in_doubt = rng.choice(list(held))
                    verb = rng.choice(["Close", "Refuse"])
                    grant = line.call(verb, id=in_doubt, **{"errno": "ENOMEM"} if verb == "Refuse" else {})
                    if verb == "Close":
                        closed.add(held.pop(in_doubt)["id"])
                        # Not sooner: on a busy machine, its time may pass with no work done.
                        if not killer.ident:
                            killer.start()
                        continue
                else:
                    grant = line.call("Open", send_wr=rng.randint(1, 99), block_size=rng.choice([64, 1024]))
                held[grant["id"]] = grant
        assert killer.ident, "the round ended before any close"
        killer.join()
        restart(daemon)
        found = {each["id"]: each for each in connections(daemon)}
        held.pop(in_doubt, None)
        assert all(found.get(key) == grant for key, grant in held.items())
        assert not closed & found.keys()
        assert len(found) <= len(held) + 1
        blocks = [
            (extent["slab"], extent["offset"] + at * each["block_size"])
            for each in found.values()
            for extent in each["extents"]
            for at in range(extent["blocks"])
        ]
        assert len(blocks) == len(set(blocks))
        held = found


async def test_traffic_never_notices_and_the_holder_reattaches_by_itself(start_daemon):
    daemon = start_daemon(device())
    buffer = bytearray(4096)
    async with pair() as ends, await rdmad.register(buffer):
        links = [path_of(end) for end in ends]
        anothers = daemon.varlink().call("Open")
        async with pair():
            daemon.kill()
            await exchange(*ends)
        await asyncio.to_thread(daemon.start)
        await until(
            lambda: {each["id"] for each in connections(daemon)} == {anothers["id"], *(end.grant.id for end in ends)}
        )
        await until(lambda: daemon.get(f"/v1/holders/pid:{os.getpid()}")["registered_bytes"] == 4096)
        daemon.varlink().call("Close", id=anothers["id"])
        async with pair() as later:
            await exchange(*later)
            await exchange(*ends)
            assert (later[0].transport, [path_of(end) for end in ends]) == ("rdma", links)
    assert daemon.is_empty()


async def test_a_holder_catches_up_after_the_daemon_has_hung(start_daemon):
    daemon = start_daemon(device())
    async with pair(timeout=1.5):
        daemon.process.send_signal(signal.SIGSTOP)
    async with pair(timeout=1.5) as ends:
        assert ends[0].grant.reason == "no_daemon"
        daemon.process.send_signal(signal.SIGCONT)
        await until(lambda: all(end.transport == "rdma" for end in ends))
        assert len(connections(daemon)) == 2
    await until(daemon.is_empty)


def test_a_connection_keeps_its_partition_and_its_lowered_mtu(start_daemon):
    daemon = start_daemon(device(pkeys=[0xFFFF, 0x8002]))
    device_id = daemon.get("/v1/devices/sim0")["id"]
    daemon.varlink().call("ReportPath", peer="192.0.2.9", device_id=device_id, port=1, works=True, mtu=1024)
    grant = daemon.varlink().call("Open", pkey=2, peer="192.0.2.9")
    daemon.kill()
    daemon.start()
    assert (daemon.show(grant), grant["mtu"]) == (grant, 1024)
    assert daemon.varlink().call("Retry", id=grant["id"])["pkey_index"] == 1
