"""The packages' whole life, in a guest with no network. The rpm runs on this Debian too, with no check of its needs."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from tests.deploy.built import BUILT, ROOT, package
from tests.support.daemon import eventually
from tests.support.manual import blocks
from tests.systemd.conftest import TEST_DROP_IN
from tests.systemd.service import Service, as_nobody, journal, run
from tests.systemd.traffic import grants, numbered_stream

pytestmark = pytest.mark.timeout(900)

TRACER_START_SECONDS = 120
CHANGES = Path("/run/usr/upper")
INSTALL = {"deb": "dpkg --install", "rpm": "rpm --upgrade --nodeps"}
PURGE = {"deb": "dpkg --purge rdmad", "rpm": "rpm --erase --nodeps rdmad"}
EDITED = '[sizing]\nqueue_memory = "123MiB"\n'


def shell(command, check=True):
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    # The guest's dpkg has no lists of its other packages' files, and warns of each.
    assert done.returncode == 0 or not check, re.sub("dpkg: warning: files list.*\n", "", done.stdout) + journal()
    return done


def install(kind, revision=1, **options):
    return shell(f"{INSTALL[kind]} {package(kind, revision)}", **options)


def left_behind():
    """The guest's own drop-in is not counted."""
    found = shell("find /etc /var /run -xdev -path '*rdmad*' ! -path '/var/log/*' ! -path '*/rdmad.service.d*'").stdout
    return sorted(found.split())


@pytest.fixture(scope="module", autouse=True)
def debian(pytestconfig):
    if not pytestconfig.getoption("in_guest"):
        pytest.skip("it installs packages, so it runs only in the guest: make test-deploy")
    shell(f"mkdir -p {CHANGES} /run/usr/work /var/lib/dpkg/info /var/lib/dpkg/updates")
    shell(f"mount -t overlay -o lowerdir=/usr,upperdir={CHANGES},workdir=/run/usr/work overlay /usr")
    shutil.copy(BUILT / "dpkg-status", "/var/lib/dpkg/status")
    Path("/var/lib/dpkg/info/format").write_text("1\n")
    # A container's image has one that forbids every start.
    Path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)
    Service().add_drop_in("test.conf", TEST_DROP_IN.replace("WatchdogSec=8", "WatchdogSec=120"))


@pytest.fixture
def service(no_stray_daemon, monkeypatch):
    monkeypatch.delenv("RDMAD_SOCKET")
    monkeypatch.setenv("PATH", os.defpath + ":/usr/sbin")
    return Service()


@pytest.mark.parametrize("kind", INSTALL)
def test_it_installs_serves_upgrades_under_traffic_and_goes(service, kind):
    assert not left_behind()
    install(kind)
    assert [service.unit_property(name) for name in ("ActiveState", "UnitFileState")] == ["active", "enabled"]
    assert "rxe0" in shell("rdmactl devices").stdout
    assert "is elastic" in shell("rdmactl run -- build/guest/unmodified deep 2000000 1").stdout
    service.config_path.write_text(EDITED)
    with numbered_stream() as stream:
        next(stream)
        before = grants(service)
        pids = {unit: service.unit_property("MainPID", unit) for unit in ("rdmad.service", "rdmad-root.service")}
        assert len(before) == 2
        install(kind, 2)
        assert not [unit for unit, pid in pids.items() if service.unit_property("MainPID", unit) in (pid, "0")]
        assert service.get("/v1/status")["queue_memory"]["limit_bytes"] == 123 << 20
        print(f"{next(stream)[0]} messages came back")
        assert grants(service) == before
    shell(PURGE[kind])
    assert shell("systemctl is-active rdmad.socket rdmad rdmad-root", check=False).stdout == "inactive\n" * 3
    if kind == "rpm":  # It has no purge.
        assert Path("/etc/rdmad/rdmad.toml.rpmsave").read_text() == EDITED
        shell("rm -r /etc/rdmad /run/rdmad /run/rdmad-root /var/lib/rdmad")
    assert not left_behind()
    assert "Traceback" not in journal()


def test_the_three_steps_of_rolling_out(service):
    page = ROOT / "docs/rollout.md"
    (monitoring,), (open_socket,) = blocks(page, "toml"), blocks(page, "ini")
    drop_in = Path("/etc/systemd/system/rdmad.socket.d/override.conf")
    deep = "rdmactl run -- /run/unmodified deep 2000000 1"
    for path, text in ((service.config_path, monitoring), (drop_in, "")):
        path.parent.mkdir()
        path.write_text(text)
    shell("cp build/guest/unmodified /run; chmod 666 /dev/infiniband/uverbs0; systemctl mask rdmad-root")
    install("deb")
    assert service.unit_property("ActiveState", "rdmad-root.service") == "inactive"
    assert "is elastic" not in shell(deep, check=False).stdout

    shell("systemctl unmask rdmad-root && systemctl start rdmad-root")
    eventually(lambda: service.get("/v1/status")["tracing"] == "on" or time.sleep(2), TRACER_START_SECONDS)

    service.config_path.write_text(monitoring.replace("monitor_only = true", ""))
    shell("systemctl reload rdmad")
    eventually(lambda: "is elastic" in shell(deep, check=False).stdout)
    drop_in.write_text(open_socket)
    shell("systemctl daemon-reload; systemctl restart rdmad.socket rdmad")
    assert "is elastic" in run(*deep.split(), **as_nobody()).stderr
    shell(f"{PURGE['deb']}; rm -r {drop_in.parent}")
    assert not left_behind()


def test_the_last_releases_deb_is_upgraded_with_its_config_history_and_connections(service):
    install("deb", 0)
    service.config_path.write_text(EDITED)
    shell("systemctl mask --now rdmad-root; systemctl reload rdmad")
    limited = "prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock"
    assert "register MR" in shell(f"{limited} rdmactl run -- ibv_rc_pingpong -g 1 -s 1048576", check=False).stdout
    refusals = eventually(lambda: [(each["pid"], each["cause"]) for each in service.get("/v1/refusals")["items"]])
    assert service.get("/v1/status")["version"] == "0.2.0"
    with numbered_stream() as stream:
        next(stream)
        before = grants(service)
        install("deb")
        status = service.get("/v1/status")
        assert status["version"] != "0.2.0" and status["queue_memory"]["limit_bytes"] == 123 << 20
        print(f"{next(stream)[0]} messages came back")
        assert grants(service) == before
    assert [(each["pid"], each["cause"]) for each in service.get("/v1/refusals")["items"]] == refusals
    assert not Path("/usr/lib/rdmad/pyvenv.cfg").exists()
    shell(f"{PURGE['deb']}; systemctl unmask rdmad-root.service")
    assert not left_behind()


def test_the_deb_takes_over_from_make_install_of_the_last_release(service):
    shell(f"tar --extract --no-same-owner --directory=/ --file {BUILT}/released.tar")
    service.config_path.write_text(EDITED)
    shell(f"{BUILT}/released/tools/install --activate")
    assert service.get("/v1/status")["version"] == "0.2.0"
    with numbered_stream() as stream:
        next(stream)
        before = grants(service)
        refused = install("deb", check=False)
        assert refused.returncode != 0 and not Path("/usr/lib/rdmad").exists()
        shell(re.search(r"^  (rm -r /.*)$", refused.stdout, re.MULTILINE)[1])
        install("deb")
        status = service.get("/v1/status")
        assert status["version"] != "0.2.0" and status["queue_memory"]["limit_bytes"] == 123 << 20
        print(f"{next(stream)[0]} messages came back")
        assert grants(service) == before
    assert not [name for name in left_behind() if "/local/" in name]
    eventually(lambda: service.unit_property("ActiveState", "rdmad-root.service") == "active")
    # The socket's unit has moved, and must still start the daemon.
    shell("systemctl stop rdmad.service")
    # Under emulation it may start too slowly for the first call.
    eventually(lambda: shell("rdmactl status", check=False).returncode == 0)
    assert "package is installed" in shell("tools/install", check=False).stdout


def test_an_upgrade_keeps_the_operators_choices_and_a_daemon_with_a_bad_config(service):
    shell("systemctl mask --now rdmad-root.service")
    pid = service.unit_property("MainPID")
    service.config_path.write_text("[sizing]\nqueue_memroy = 1\n")
    assert "sizing.queue_memroy" in install("deb", 2, check=False).stdout
    assert service.unit_property("MainPID") == pid
    service.config_path.write_text(EDITED)
    shell("dpkg --configure rdmad")
    assert service.unit_property("MainPID") not in (pid, "0")
    assert service.unit_property("ActiveState", "rdmad-root.service") == "inactive"

    shell("dpkg --remove rdmad")
    install("deb")
    assert service.get("/v1/status")["queue_memory"]["limit_bytes"] == 123 << 20
    shell("systemctl disable --now rdmad.service")
    install("deb", 2)
    assert [service.unit_property(name) for name in ("ActiveState", "UnitFileState")] == ["inactive", "disabled"]
    shell(f"{PURGE['deb']}; systemctl unmask rdmad-root.service")
    assert not left_behind()
