"""The command, and its report."""

import asyncio
import contextlib
from pathlib import Path
from typing import NamedTuple, NoReturn

import click
from rich.text import Text

from rdmad.cli.common import COULD_NOT_CHECK, ONLY_OWN, cell, show
from rdmad.cli.json_output import json_option, print_json
from rdmad.cli.start import ExitAtOnce
from rdmad.config.file import ConfigError, load_config
from rdmad.config.settings import Config
from rdmad.diagnosis.checks.refusals import with_few_refusals
from rdmad.diagnosis.findings import Finding, adjusted
from rdmad.protocol.errors import Error
from rdmad.protocol.text import printable
from rdmad.runtime.daemon_socket import NoDaemon
from rdmad.runtime.locations import CONFIG_PATH

DEADLINE_SECONDS = 90


class _Outcome(NamedTuple):
    findings: list[Finding]
    scope: str
    source: str
    lines: list[str]  # For people, ahead of the findings.
    more: dict[str, object]  # For scripts.


async def _examine_host(config: Config, sysfs: Path | None, interval_seconds: float) -> _Outcome:
    from rdmad.cli.doctor.examination import thoroughly

    examination = await thoroughly(config, sysfs, interval_seconds)
    node, (findings, left_out) = examination.node, examination.outcome
    status = node.status
    tracing = status.tracing if status else "off"
    lines = [f"Left out: the check of {each.check}, as {each.why}." for each in left_out]
    if not (sysfs or status):
        lines.append("A program that has died may not show here, since only the daemon keeps that record.")
    lines += [ONLY_OWN] * bool(status and status.shown != "all")
    more: dict[str, object] = {"tracing": tracing, "left_out": [each.model_dump() for each in left_out]}
    scope = f"devices {len(node.devices)}"
    return _Outcome(findings, scope, examination.source, [*lines, ""] if lines else [], more)


async def _expectations(config: Config, sysfs: Path | None) -> str:
    from rdmad.cli.doctor import evidence, examination, expectations

    with contextlib.suppress(NoDaemon):
        if not sysfs:
            return expectations.as_config(await examination.from_daemon(config))
    return expectations.as_config(await evidence.from_host(config, sysfs))


def _give_up(why: str, as_json: bool) -> NoReturn:
    if as_json:
        print_json({"result": "unknown", "error": why, "findings": []})
    click.echo(f"Could not check: {printable(why)}", err=True)
    raise ExitAtOnce(COULD_NOT_CHECK)


@click.command()
@click.option(
    "--config", "config_path", type=click.Path(path_type=Path), metavar="FILE", help=f"Default: {CONFIG_PATH}."
)
@click.option("--ignore", multiple=True, metavar="ID[:SUBJECT]", help="Pass over a finding. May be repeated.")
@click.option(
    "--interval", type=click.FloatRange(0, 60), default=1, metavar="SECONDS", help="How long to watch the counters."
)
@click.option("--sysfs", type=click.Path(exists=True, file_okay=False, path_type=Path), help="Examine a captured tree.")
@click.option("--job", metavar="ID", help="Tell one job's story, even after it has ended. Such as slurm:106.")
@click.option(
    "--nodes", metavar="NODESET", help="With --job: ask these nodes, and name the one at fault. Such as gpu[01-64]."
)
@click.option("--via", metavar="COMMAND", help="With --nodes: what runs a command on {node}. Default: ssh.")
@click.option("--expectations", is_flag=True, help="Print the config that expects the ports that work now.")
@json_option
def doctor(
    config_path: Path | None,
    ignore: tuple[str, ...],
    interval: float,
    sysfs: Path | None,
    job: str | None,
    nodes: str | None,
    via: str | None,
    expectations: bool,
    as_json: bool,
) -> None:
    """Find what stands in RDMA's way on this host, with or without a daemon.

    Exits 0 if it is healthy or has only warnings, 1 for a failure, and 2 if it could not be checked.
    """
    if job is not None and sysfs:
        raise click.UsageError("--job asks the daemon, so it cannot go with --sysfs")
    if (nodes is not None and job is None) or (via is not None and nodes is None):
        raise click.UsageError("--nodes needs --job, and --via needs --nodes")
    if expectations and (job is not None or as_json):
        raise click.UsageError("--expectations prints a config, so it cannot go with --job or --json")
    from rdmad.diagnosis.runner import require_known  # It loads every check, which no other command needs.

    try:
        config = load_config(config_path)
        ignored = [*config.doctor.ignore, *ignore]
        require_known([*ignored, *config.doctor.severity])
        if expectations:
            click.echo(asyncio.run(asyncio.wait_for(_expectations(config, sysfs), DEADLINE_SECONDS)))
            return
        settings = config.doctor.model_copy(update={"ignore": ignored})
        if job is not None:
            from rdmad.cli.doctor.job import tell, tell_of_nodes

            tell(job, settings, DEADLINE_SECONDS, as_json) if nodes is None else tell_of_nodes(job, nodes, via, as_json)
            return
        outcome = asyncio.run(asyncio.wait_for(_examine_host(config, sysfs, interval), DEADLINE_SECONDS + interval))
    except (ConfigError, Error, OSError, ValueError) as error:
        _give_up(str(error) or "the host did not answer in time", as_json)
    findings = adjusted(outcome.findings, settings)
    result, passed_over = findings[0].severity if findings else "ok", len(outcome.findings) - len(findings)
    findings = with_few_refusals(findings)
    if as_json:
        items = [finding._asdict() for finding in findings]
        print_json(
            {"result": result, "source": outcome.source, "findings": items, "ignored": passed_over} | outcome.more
        )
    else:
        show(*outcome.lines)
        for finding in findings:
            heading = Text.assemble(
                cell(finding.severity), " ", (f"{finding.id}: {printable(finding.subject)}", "bold")
            )
            show(heading, f"  {finding.evidence}", f"  Fix: {finding.fix}", "")
        counts = f"{outcome.scope}, findings {len(findings)}, ignored {passed_over}"
        show(Text.assemble(cell(result), printable(f": {counts}. Checked through {outcome.source}.")))
    raise ExitAtOnce(int(result == "failure"))
