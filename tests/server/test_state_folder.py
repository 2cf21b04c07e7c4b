import shutil
import signal

import pytest

from tests.support.daemon import device, eventually
from tests.support.programs import running, said_by

_HOLDS = """
async def main():
    listener = await rdmad.listen("127.0.0.1", 0)
    ends = await rdmad.connect("127.0.0.1", listener.port), await listener.accept()
    print("ready")
    sys.stdin.read()
asyncio.run(main())
"""

HARMS = {
    "folder": shutil.rmtree,
    "moved": lambda state: state.rename(state.with_name("elsewhere")),
    "books": lambda state: (state / "books.sqlite3").unlink(),
    "log": lambda state: (state / "books.sqlite3-wal").unlink(),
}


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir(0o700)
    return tmp_path / "state"


@pytest.fixture
def daemon(start_daemon, state):
    return start_daemon('pool.reserve = "2MiB"\n' + device(), "--state-dir", state)


def restarted(daemon, stop=signal.SIGKILL):
    daemon.process.send_signal(stop)
    daemon.process.wait()
    assert "Traceback" not in daemon.log, daemon.log
    daemon.start()
    return daemon.get("/v1/connections")["items"]


@pytest.mark.parametrize("harm", HARMS)
def test_deleted_books_are_written_anew(daemon, state, harm):
    # Its loop is blocked, so it cannot tell the daemon again what it has.
    with running(_HOLDS) as program:
        assert said_by(program) == "ready"
        daemon.open()
        HARMS[harm](state)
        eventually(lambda: "were deleted" in daemon.log and not daemon.metric("rdmad_storage_failing"), 20)
        daemon.open()
        before = daemon.get("/v1/connections")["items"]
        assert (len(before), restarted(daemon)) == (4, before)
        assert state.stat().st_mode & 0o777 == 0o700
        daemon.open()
        assert "were deleted" not in daemon.log


def test_even_if_the_daemon_is_stopped_at_once(daemon, state):
    granted = daemon.open()
    shutil.rmtree(state)
    assert restarted(daemon, signal.SIGTERM) == [granted]


def test_while_it_cannot_be_made_again_there_are_no_grants_and_the_reason_is_given(daemon, state):
    kept = daemon.open()
    daemon.process.send_signal(signal.SIGSTOP)
    shutil.rmtree(state)
    state.write_text("in the way")
    daemon.process.send_signal(signal.SIGCONT)
    eventually(lambda: "no new grants" in daemon.log, 20)
    response = daemon.request("POST", "/v1/connections")
    assert (response.status, f"cannot keep the books in {state}" in response.body["detail"]) == (503, True)
    state.unlink()
    eventually(lambda: not daemon.metric("rdmad_storage_failing"))
    assert restarted(daemon) == [kept]
