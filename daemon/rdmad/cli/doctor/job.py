"""Prints the story of one job, on this node or on many."""

import asyncio
import sys
import time

import click

from rdmad.cli.common import COULD_NOT_CHECK, show
from rdmad.cli.doctor import story as stories
from rdmad.cli.json_output import print_json
from rdmad.config.settings import Doctor
from rdmad.diagnosis.checks.refusals import refusals, with_few_refusals
from rdmad.diagnosis.findings import adjusted
from rdmad.protocol.errors import NotFound
from rdmad.protocol.stories import unquoted
from rdmad.protocol.text import printable


def tell_of_nodes(job_id: str, nodes: str, via: str | None, as_json: bool) -> None:
    from rdmad.cli.doctor.nodes import DEFAULT_VIA, for_people, gather, node_names
    from rdmad.diagnosis.blame import Told, blame

    answers = gather(node_names(nodes), via or DEFAULT_VIA, job_id)
    found = blame(answers)
    print_json(found.model_dump()) if as_json else show(*for_people(job_id, found))
    if not any(isinstance(each, Told) for each in answers.values()):
        sys.exit(COULD_NOT_CHECK)


def tell(job_id: str, settings: Doctor, deadline_seconds: float, as_json: bool) -> None:
    try:
        story = asyncio.run(asyncio.wait_for(stories.of_job(unquoted(job_id)), deadline_seconds))
    except NotFound as error:
        if as_json:
            print_json({"result": "unknown", "verdict": "nothing_seen", "error": str(error), "findings": []})
        click.echo(f"Could not check: {printable(str(error))}", err=True)
        sys.exit(COULD_NOT_CHECK)
    if not as_json:
        show(*stories.for_people(story))
        return
    found = list(refusals(story.incidents, story.time))
    findings = adjusted(found, settings)
    result = findings[0].severity if findings else "nothing_seen" if story.verdict == "nothing_seen" else "warning"
    as_doctor: dict[str, object] = {"result": result, "source": "the daemon", "ignored": len(found) - len(findings)}
    as_doctor["findings"] = [each._asdict() for each in with_few_refusals(findings)]
    as_doctor["job"] = story.jobs[0].model_dump()
    print_json(as_doctor | story.model_dump() | {"time": time.time()})
    sys.exit(result == "failure")
