import asyncio

import aiohttp

from tests.support.daemon import device


async def test_ten_thousand_connections_return_after_a_flap_and_allocate_only_qps(start_daemon):
    daemon = start_daemon(device())
    async with aiohttp.ClientSession(f"http://{daemon.address}", connector=aiohttp.TCPConnector(limit=0)) as http:

        async def post(path, **body):
            async with http.post(f"/v1/connections{path}", json=body, raise_for_status=True) as response:
                return await response.json()

        async def confirmed(path, **body):
            offer = await post(path, **body)
            assert offer["state"] == "offered"
            return (await post(f"/{offer['id']}/confirm"))["id"]

        async def open_all(holder):
            return [await confirmed("", holder=f"h{holder}", will_confirm=True, block_size=64) for _ in range(100)]

        async def retry_all(ids):
            return [await confirmed(f"/{each}/retry") for each in ids]

        holders = await asyncio.gather(*map(open_all, range(100)))
        before = daemon.get("/v1/pool")
        daemon.fault("sim0", "port_down")
        assert daemon.get("/v1/connections?state=interrupted&limit=1")["total"] == 10_000
        daemon.fault("sim0", "port_up")
        storm = asyncio.gather(*map(retry_all, holders))
        health_checks = 0
        while not storm.done():
            async with http.get("/healthz", raise_for_status=True):
                health_checks += 1
            await asyncio.wait([storm], timeout=0.05)
        assert await storm == holders
    assert health_checks > 3
    assert daemon.get("/v1/connections?state=active&transport=rdma&limit=1")["total"] == 10_000
    after = daemon.get("/v1/pool")
    assert (
        (after["slabs_made"], after["registrations_made"])
        == (before["slabs_made"], before["registrations_made"])
        == (100, 100)
    )
