"""The files and scripts of the deb and the rpm, and the deb on each Debian."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.deploy.built import ROOT, debian, package

SHELLCHECK = ["shellcheck", "--external-sources"]


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask_rpm(*arguments):
    return run("rpm", "--query", "--package", *arguments, package("rpm"))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--raw-extract", package("deb"), folder)
    return folder


def test_the_deb_holds_all_that_a_node_needs(tree):
    wanted = [
        *(f"bin/{name}" for name in ("rdmad", "rdmad-root", "rdmactl")),
        *(f"lib/systemd/system/{each.name}" for each in (ROOT / "systemd").glob("rdmad*.s[eo]*")),
        *(f"share/rdmad/slurm/{each.name}" for each in (ROOT / "deploy/slurm").iterdir()),
        "lib/rdmad/librdmad-run.so",
        "lib/rdmad/lib/libbpf.so.1",
        "lib/sysusers.d/rdmad.conf",
        "share/bash-completion/completions/rdmactl",
        "share/zsh/site-functions/_rdmactl",
        "share/fish/vendor_completions.d/rdmactl.fish",
    ]
    assert not [name for name in wanted if not (tree / "usr" / name).is_file()]


def test_its_dependencies_are_those_of_the_lock(tree):
    locked = set(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "deploy/requirements.lock").read_text(), re.MULTILINE))
    folders = tree.glob("usr/lib/rdmad/lib/python*/site-packages/*.dist-info")
    held = {tuple(each.stem.replace("_", "@").lower().split("-")) for each in folders}
    assert [name for name, version in held if (name.replace("@", "-"), version) not in locked] == ["rdmad"]


def test_nothing_in_it_names_where_it_was_built(tree):
    places = re.compile(rb"%s|/tmp/tmp\.\w{10}|/tmp/pip-\w+-\w{8}" % re.escape(bytes(ROOT)))
    files = [each for each in tree.rglob("*") if each.is_file() and not each.is_symlink()]
    assert len(files) > 1000
    assert not [each for each in files if places.search(each.read_bytes())]


def test_the_rpm_has_the_debs_files_and_keeps_an_edited_config(tree):
    rows = [
        line.split(" ", 3)
        for line in ask_rpm(
            "--qf", "[%{FILEMODES:perms} %{FILEUSERNAME} ,%{FILEFLAGS:fflags} %{FILENAMES}\n]"
        ).splitlines()
    ]
    assert not [name for mode, owner, _, name in rows if owner != "root" or (mode[0] != "l" and "w" in mode[3:])]
    assert [(flags, name) for _, _, flags, name in rows if "c" in flags] == [(",cn", "/etc/rdmad/rdmad.toml")]
    in_deb = {
        Path("/", each.relative_to(tree))
        for each in (tree / "usr").rglob("*")
        if not each.is_dir() or each.is_symlink()
    }
    assert {Path(name) for mode, _, _, name in rows if mode[0] != "d" and name.startswith("/usr")} == in_deb


def test_the_rpm_needs_little_and_offers_only_itself():
    needs = {each for each in ask_rpm("--requires").splitlines() if not each.startswith(("rpmlib(", "config("))}
    assert needs == {"/bin/sh", "glibc >= 2.28", "libibverbs", "sed", "systemd"}
    assert {each.partition("(")[0].split()[0] for each in ask_rpm("--provides").splitlines()} <= {"config", "rdmad"}


@pytest.mark.parametrize("tag", ["PREIN", "POSTIN", "POSTTRANS", "PREUN", "POSTUN"])
def test_the_rpms_scripts_are_sound(tag):
    script = ask_rpm("--qf", f"%{{{tag}}}")
    assert (ROOT / "deploy/service.sh").read_text().partition("\n\n")[2] in script
    run(*SHELLCHECK, "--shell=sh", "-", input=script)


def test_the_other_scripts_are_sound(tree):
    ours = [
        *ROOT.glob("deploy/slurm/*[!c]"),
        *ROOT.glob("deploy/*/build"),
        ROOT / "deploy/packages/lock",
        ROOT / "deploy/container/start",
    ]
    run(*SHELLCHECK, *ours, *(tree / "DEBIAN" / name for name in ("preinst", "postinst", "prerm", "postrm")))


def test_its_programs_need_only_an_old_c_library_and_search_no_folder_but_their_own(tree):
    files = [each for each in tree.rglob("*") if each.is_file() and each.read_bytes().startswith(b"\x7fELF\2\1\1")]
    said = run("readelf", "--dynamic", "--version-info", *files)
    assert max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", said))) <= 28
    assert not re.findall(r"Library r\w*path: \[(?:.*:)?[^$].*", said)
    outside = set(re.findall(r"Shared library: \[([\w+-]+)", said)) - {each.name.partition(".")[0] for each in files}
    assert outside <= {"libc", "libdl", "libm", "libpthread", "librt", "libutil", "ld-linux-x86-64"}


MAIN_JOB = """
rdmad --simulate 2>/dev/null &
until rdmactl devices >/dev/null 2>&1; do sleep 0.2; done
rdmactl serve 127.0.0.1:7000 >/dev/null &
until rdmactl ping 127.0.0.1:7000 2>/dev/null; do sleep 0.2; done
rdmactl run -- grep -c librdmad-run /proc/self/maps
rdmactl health
"""


@pytest.mark.parametrize("suite", ["bullseye", "bookworm", "trixie"])
def test_the_same_deb_runs_the_main_job(suite):
    root = debian(suite)
    assert not list(root.glob("usr/bin/python*"))
    apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", f"--mount-proc={root}/proc"]
    enter = ["sh", "-c", 'ip link set lo up && exec chroot "$0" sh -ec "$1"', root, MAIN_JOB]
    said = run(*apart, *enter, env={"PATH": "/usr/sbin:/usr/bin:/bin"}, timeout=120)
    assert "Over RDMA" in said and said.splitlines()[-1].startswith("ok")
