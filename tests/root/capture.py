"""Captures the records of `verbs_user failures` for tests/data. It runs in the guest:

tools/rdma-vm [-r FOLDER] .venv/bin/python -m tests.root.capture VERSION [FOLDER OF ANOTHER LIBIBVERBS]
"""

import contextlib
import gzip
import subprocess
import sys
from pathlib import Path

from rdmad.root import tracer
from rdmad.root.libbpf import BpfObject


def main(version, library_folder=""):
    with contextlib.closing(BpfObject()) as bpf:
        bpf.load(tracer.OBJECT)
        bpf.open_ring("records")
        bpf.attach("on_command", tracer.MAIN_FUNCTION)
        bpf.attach("on_return", tracer.MAIN_FUNCTION, at_return=True)
        bpf.attach_to_tracepoint("on_exit", "sched_process_exit")
        subprocess.run(["build/guest/verbs_user", "failures"], env={"LD_LIBRARY_PATH": library_folder}, check=True)
        Path(f"tests/data/records-of-libibverbs-{version}.gz").write_bytes(gzip.compress(bpf.take_records(), mtime=0))


if __name__ == "__main__":
    main(*sys.argv[1:])
