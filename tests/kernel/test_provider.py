"""The libibverbs provider, under the contract that the simulated one keeps."""

import contextlib
from ipaddress import IPv6Address

import pytest

from rdmad.verbs import ibverbs
from rdmad.verbs.interface import Status
from tests.support.verbs_contract import VerbsContract


class TestLibibverbs(VerbsContract):
    @pytest.fixture
    def context(self, daemon, device):
        with contextlib.closing(ibverbs.Context(daemon.get(f"/v1/devices/{device}")["index"])) as context:
            yield context

    @pytest.fixture
    def address(self, address, daemon, device):
        grant = daemon.open(device=device, peer=address)
        daemon.close(grant)
        return grant["gid_index"], grant["lid"], IPv6Address(grant["gid"]).packed

    @pytest.fixture
    def wrong_local_key_statuses(self, daemon, device):
        # On Linux 6.12, rxe reports the request at fault as flushed, like those behind it.
        is_rxe = daemon.get(f"/v1/devices/{device}")["driver"] == "rxe"
        return {Status.LOC_PROT_ERR, Status.WR_FLUSH_ERR} if is_rxe else {Status.LOC_PROT_ERR}
