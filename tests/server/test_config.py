import subprocess

import pytest

from rdmad.config.settings import Size
from rdmad.server.config_file import ConfigError, load
from tests.support import forked
from tests.support.daemon import BIN

CLEAN = '[pool]\nreserve = "64MiB"\n[sizing]\nsend_wr = 32\n'


def read(tmp_path, data):
    (tmp_path / "rdmad.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load(tmp_path / "rdmad.toml").config


def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path):
    messy = "\ufeff" + CLEAN.replace("\n", "\r\n").replace("64MiB", " 64 mib")
    assert read(tmp_path, messy) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [(4096, 4096), ("4096", 4096), ("1.5GiB", 3 << 29), ("64M", 64 << 20), ("64 MB", 64_000_000), ("2.5 %", 25)],
)
def test_sizes(text, size_bytes):
    assert Size.parse(text).of(1000) == size_bytes


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("[sizing]\nsendwr = 1", "sizing.sendwr: unknown field"),
        ("[sizing]\nsend_wr = -1", "sizing.send_wr"),
        ('[pool]\nlimit = "1,5GiB"', "pool.limit: should be a number of bytes"),
        ('[pool]\nlimit = "101%"', "pool.limit"),
        ("[pool]\nlimit = 0.1", "pool.limit"),
        ('[http]\nlisten = "9474"', "http.listen: should be HOST:PORT"),
        ('[http]\ntoken_file = "absent"', "http.token_file: .*No such file"),
        ('[[simulate.device]]\nname = "a"\nprofile = "mlx6"', "simulate.device.0.profile"),
        ('[[simulate.device]]\nname = "a"\n' * 2, "the name a is used 2 times"),
        ("[pool\n", "line 1"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, data, words):
    with pytest.raises(ConfigError, match=words):
        read(tmp_path, data)


def test_a_bad_config_exits_2(tmp_path):
    (tmp_path / "bad.toml").write_text("[pool]\nreserv = 1")
    done = subprocess.run(
        [BIN / "rdmad", "--config", tmp_path / "bad.toml", "--check-config"], capture_output=True, text=True
    )
    assert (done.returncode, "pool.reserv" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('socket.group = "no-such-group"', "socket.group: there is no group"),
        ('doctor.ignore = ["port_dwon:mlx5_0/1"]', "doctor.ignore: no finding has the id port_dwon"),
        ("monitor_only = true\n[[quota]]\nuser = 0\nconnections = 1", "monitor_only turns every quota off"),
    ],
)
def test_a_check_fails_on_what_would_have_no_effect(tmp_path, text, words):
    (path := tmp_path / "rdmad.toml").write_text(text)
    done = forked.run("rdmad", "--config", path, "--check-config")
    assert (done.returncode, words in done.stderr) == (2, True)
