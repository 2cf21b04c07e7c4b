import subprocess

from tests.support.daemon import Daemon


def test_a_full_state_disk_gives_a_clear_error_and_recovers(in_guest, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "state", tmp_path], check=True)
    try:
        with Daemon('pool.reserve = "2MiB"', "--state-dir", tmp_path) as daemon:
            subprocess.run(["dd", "if=/dev/zero", f"of={tmp_path}/filler"], capture_output=True)
            responses = [daemon.request("POST", "/v1/connections", {"block_size": 64}) for _ in range(10)]
            assert "disk is full" in next(each.body["detail"] for each in responses if each.status == 503)
            granted = [each.body for each in responses if each.status == 201]
            assert daemon.get("/v1/connections")["items"] == granted
            (tmp_path / "filler").unlink()
            assert daemon.open()["transport"] == "rdma"
    finally:
        subprocess.run(["umount", tmp_path], check=True)
