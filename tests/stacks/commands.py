"""How to start other people's programs, which tools/fetch-stacks has fetched."""

import sys
from pathlib import Path

STACKS = Path(__file__).parents[2] / "build/stacks"
WHEELS = STACKS / "wheels"
# Shared memory and TCP are shut off, so that what is checked has crossed the device.
UCX = ["UCX_TLS=rc_verbs,ud_verbs", "UCX_NET_DEVICES=rxe0:1", "UCX_IB_GID_INDEX=1"]


def program(name, *arguments):
    path = Path(__file__).with_name("programs") / f"with_{name}.py"
    return ["env", f"PYTHONPATH={WHEELS}", sys.executable, path, *arguments]


def open_mpi(rounds, *options, prefix=()):
    home = STACKS / "openmpi"
    launcher = [home / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2, *options]
    choice = ["--mca", "pml", "ucx", "--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any"]
    rank = ["env", f"MPI4PY_LIBMPI={home}/lib/libmpi.so", *UCX, *prefix, *program("mpi", rounds)]
    return [*launcher, *choice, *rank]


def mpich(rounds, prefix=()):
    home = STACKS / "mpich"
    choice = ["MPIR_CVAR_CH4_NETMOD=ofi", "MPIR_CVAR_NOLOCAL=1", "FI_PROVIDER=verbs;ofi_rxm"]
    rank = ["env", f"MPI4PY_LIBMPI={home}/lib/libmpi.so", *choice, *prefix, *program("mpi", rounds)]
    return [home / "bin/mpiexec", "-n", 2, *rank]
