import resource
import subprocess

from rdmad.root import memlock


def test_a_limit_is_raised_only_as_its_own_config_says_and_never_lowered(tmp_path):
    def soft_limit_after(config):
        (tmp_path / "rdmad.toml").write_text(config)
        memlock.raise_limit(tmp_path / "rdmad.toml", process.pid)
        return resource.prlimit(process.pid, resource.RLIMIT_MEMLOCK)[0]

    with subprocess.Popen(
        ["prlimit", "--memlock=4096:65536", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1
    ) as process:
        process.stdout.readline()
        ours = f"[[quota]]\nuser = {tmp_path.stat().st_uid}\nmemlock = "
        configs = [
            "",
            "[[quota]]\nuser = 4242\nmemlock = 8192",
            f"monitor_only = true\n{ours}8192",
            "broken",
            f"{ours}16384",
            f"{ours}8192",
        ]
        assert list(map(soft_limit_after, configs)) == [4096, 4096, 4096, 4096, 16_384, 16_384]
