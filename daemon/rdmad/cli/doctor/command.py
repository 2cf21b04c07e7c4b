"""The command, and its report."""

import asyncio
import os
import sys
from pathlib import Path
from typing import NoReturn

import click
from rich.text import Text

from rdmad.cli.common import cell, json_option, print_json, show
from rdmad.policy.diagnosis import FINDING_IDS, diagnose, is_ignored
from rdmad.protocol.errors import Error
from rdmad.protocol.text import printable
from rdmad.server.config_file import DEFAULT_PATH, ConfigError, load_config

DEADLINE_SECONDS = 90
COULD_NOT_CHECK = 2


def _give_up(why: str, as_json: bool) -> NoReturn:
    if as_json:
        print_json({"result": "unknown", "error": why, "findings": []})
    click.echo(f"Could not check: {printable(why)}", err=True)
    sys.exit(COULD_NOT_CHECK)


@click.command()
@click.option(
    "--config", "config_path", type=click.Path(path_type=Path), metavar="FILE", help=f"Default: {DEFAULT_PATH}."
)
@click.option("--ignore", multiple=True, metavar="ID[:SUBJECT]", help="Pass over a finding. May be repeated.")
@click.option(
    "--interval", type=click.FloatRange(0, 60), default=1, metavar="SECONDS", help="How long to watch the counters."
)
@click.option("--sysfs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Examine a captured tree.")
@json_option
def doctor(
    config_path: Path | None, ignore: tuple[str, ...], interval: float, sysfs: Path | None, as_json: bool
) -> None:
    """Find what stands in RDMA's way on this host, with or without a daemon.

    Exits 0 if it is healthy or has only warnings, 1 for a failure, and 2 if it could not be checked.
    """
    from rdmad.cli.doctor.evidence import gather  # It loads half of the daemon, which no other command needs.

    try:
        config = load_config(config_path)
        ignored = [*config.doctor.ignore, *ignore]
        if unknown := [each for each in ignored if each.partition(":")[0] not in FINDING_IDS]:
            _give_up(f"no finding has the id {unknown[0]}; the ids are {', '.join(FINDING_IDS)}", as_json)
        evidence, source = asyncio.run(asyncio.wait_for(gather(config, sysfs, interval), DEADLINE_SECONDS + interval))
    except (ConfigError, Error, OSError) as error:
        _give_up(str(error) or "the host did not answer in time", as_json)
    found = diagnose(evidence, config.doctor)
    findings = [finding for finding in found if not is_ignored(finding, ignored)]
    result = findings[0].severity if findings else "ok"
    if as_json:
        items = [finding._asdict() for finding in findings]
        print_json({"result": result, "source": source, "findings": items, "ignored": len(found) - len(findings)})
    else:
        for finding in findings:
            heading = Text.assemble(
                cell(finding.severity), " ", (f"{finding.id}: {printable(finding.subject)}", "bold")
            )
            show(heading, f"  {finding.evidence}", f"  Fix: {finding.fix}", "")
        counts = f"devices {len(evidence.devices)}, findings {len(findings)}, ignored {len(found) - len(findings)}"
        show(Text.assemble(cell(result), printable(f": {counts}. Checked through {source}.")))
    if evidence.stuck_devices:
        # A thread is still inside the kernel, and an ordinary exit would wait for it.
        sys.stdout.flush()
        os._exit(result == "failure")
    sys.exit(int(result == "failure"))
