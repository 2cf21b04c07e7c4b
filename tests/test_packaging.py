"""What a user gets outside the checkout. pip needs its package index for these."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
from pathlib import Path

import pytest

from rdmad.cli.launch import LIBRARY
from rdmad.runtime.locations import SYSTEM_SOCKET
from tests.support.daemon import BIN, PATIENCE_SECONDS, environment, eventually

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parent.parent
# Root's own Python may lie where other users cannot reach it.
PYTHON = "/usr/bin/python3" if os.geteuid() == 0 else sys.executable
NOBODY = 65534
ORDINARY_USER = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, umask=0o022, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def require_venv(python):
    check = [python, "-c", "import ensurepip, tomllib"]
    if not shutil.which(python) or subprocess.run(check, capture_output=True).returncode:
        pytest.skip(f"it needs {python} to be 3.11 or later, with venv (python3-venv)")


def files_in(folder):
    return {path.relative_to(ROOT).as_posix() for path in (ROOT / folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder():
    # Not pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="rdmad-test-") as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture(scope="module")
def wheel(folder):
    """It is built from the source package, so that is tested too."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def source(folder, wheel):
    (path,) = folder.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder / path.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def git_url(source):
    if not shutil.which("git"):
        pytest.skip("it needs git")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=no"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Test"]):
        run(*git, *arguments)
    return f"git+{source.as_uri()}"


@pytest.fixture(scope="module")
def venv(folder):
    """Shared, so that the dependencies are installed once. It is where `make install` will find and upgrade it."""
    require_venv(PYTHON)
    path = folder / "stage/usr/local/lib/rdmad"
    run(PYTHON, "-m", "venv", path)
    return path


@pytest.mark.parametrize(
    ("setting", "words"),
    [({"CC": "absent-cc"}, "there was no C compiler"), ({"CFLAGS": "-nostdinc"}, "headers were missing")],
)
def test_without_a_compiler_or_the_headers_the_wheel_is_pure_and_run_says_why(source, tmp_path, setting, words):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source, env=os.environ | setting)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    done = subprocess.run([BIN / "rdmactl", "run", "true"], env=environment(tmp_path), capture_output=True, text=True)
    assert (done.returncode, words in done.stderr) == (125, True), done.stderr


def test_without_clang_the_wheel_is_built_and_tracing_says_why(source, tmp_path):
    no_clang = os.environ | {"CLANG": "absent-clang"}
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=source, env=no_clang)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as archive:
        archive.extractall(tmp_path)
    command = [sys.executable, "-c", "from rdmad.root.tracer import Probes; Probes()"]
    said = subprocess.run(command, env=environment(tmp_path), capture_output=True, text=True).stderr
    assert "without its BPF program, as there was no absent-clang" in said


def test_the_wheel_has_the_preload_library(wheel, source):
    if not LIBRARY.exists():
        pytest.skip("it needs a C compiler and the rdma-core headers")
    with zipfile.ZipFile(wheel) as archive:
        assert "rdmad/librdmad-run.so" in archive.namelist()
    assert "-py3-none-linux_" in wheel.name and not list(source.rglob("*.so"))


def test_the_packages_carry_the_page_the_units_and_the_config(wheel, source):
    page, shared = files_in("daemon/rdmad/server/page"), files_in("systemd") | files_in("config")
    assert page and shared
    assert not [name for name in page | shared if not (source / name).is_file()]
    with zipfile.ZipFile(wheel) as archive:
        names = {re.sub(r"^.*\.data/data/share/rdmad/", "", name) for name in archive.namelist()}
    assert shared | {name.removeprefix("daemon/") for name in page} <= names


@pytest.mark.parametrize("origin", ["wheel", "git_url"])
def test_an_ordinary_user_needs_no_socket_flag(request, folder, venv, origin):
    if SYSTEM_SOCKET.exists():
        pytest.skip("with no flag, the clients would reach this host's own daemon")
    run(venv / "bin/pip", "uninstall", "--yes", "rdmad")
    run(venv / "bin/pip", "install", "--no-compile", request.getfixturevalue(origin))
    home = folder / f"home-{origin}"
    home.mkdir(mode=0o700)
    if ORDINARY_USER:
        os.chown(home, NOBODY, NOBODY)
    user = {"cwd": home, "env": {"HOME": str(home), "XDG_RUNTIME_DIR": str(home)}, **ORDINARY_USER}

    with contextlib.ExitStack() as stack:

        def start(pattern, program, *arguments):
            log = home / f"{program}.log"
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen([venv / "bin" / program, *arguments], stdout=output, stderr=output, **user)
            stack.enter_context(process)
            stack.callback(process.kill)

            def announced():
                assert process.poll() is None, log.read_text()
                return re.search(pattern, log.read_text())

            return eventually(announced)[1]

        url = start(r"is ready on .* (http://\S+);", "rdmad", "--simulate", "--listen", "127.0.0.1:0")
        address = start(r"Listening on (\S+)\.\n", "rdmactl", "serve", "127.0.0.1:0")
        result = json.loads(run(venv / "bin/rdmactl", "ping", address, "--json", **user))
        assert (result["transport"], result["received"]) == ("rdma", 5)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(url, timeout=PATIENCE_SECONDS) as response:
            assert response.read() == (ROOT / "daemon/rdmad/server/page/index.html").read_bytes()


def test_make_install_stages_the_service_and_keeps_a_config(folder, source, venv):
    require_venv("/usr/bin/python3")
    stage = folder / "stage"
    config = stage / "etc/rdmad/rdmad.toml"
    config.parent.mkdir(parents=True)
    config.write_text("# mine\n")
    run("make", "-C", source, "install", f"DESTDIR={stage}", "PREFIX=/usr/local", "PYTHON=/usr/bin/python3")
    assert config.read_text() == "# mine\n"
    prefix = stage / "usr/local"
    assert (prefix / "bin/rdmad").read_text().startswith("#!/usr/local/lib/rdmad/bin/python")
    assert (prefix / "lib/systemd/system/rdmad.service").read_text() == (ROOT / "systemd/rdmad.service").read_text()
    assert (prefix / "lib/sysusers.d/rdmad.conf").is_file()

    # A staged script names its final interpreter, so it needs a launcher here.
    for name, word, completed in (("rdmactl", "doc", "doctor"), ("rdmad", "--sim", "--simulate")):
        launcher = folder / name
        launcher.write_text(f'#!/bin/sh\nexec {venv}/bin/python {venv}/bin/{name} "$@"\n')
        launcher.chmod(0o755)
        script = f"""source {prefix}/share/bash-completion/completions/{name}
            COMP_WORDS=({name} {word}) COMP_CWORD=1; _{name}_completion {launcher}; echo $COMPREPLY"""
        assert run("bash", "-c", script) == f"{completed}\n"


def test_make_install_refuses_a_prefix_that_the_service_could_not_see(tmp_path):
    require_venv("/usr/bin/python3")
    command = ["make", "-C", ROOT, "install", f"DESTDIR={tmp_path}", "PREFIX=/home/me", "PYTHON=/usr/bin/python3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode != 0 and "sandbox hides /home/me" in done.stderr
    assert not list(tmp_path.iterdir())
