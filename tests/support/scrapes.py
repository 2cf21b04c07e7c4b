"""A scrape of a service that has no front."""

from rdmad.api.caller import Caller
from rdmad.policy.rights import ALL_RIGHTS
from rdmad.server.metrics import Metrics


async def scrape(service):
    return (
        await Metrics(service).render(Caller(None, ALL_RIGHTS, lambda: False, service.reading_turns, None))
    ).decode()
