"""`rdmactl sim`: faults for simulated devices."""

from typing import Any, get_args

import click

from rdmad.cli.common import call, number, run_async, show
from rdmad.cli.json_output import json_option, print_json
from rdmad.cli.storm import storm
from rdmad.protocol.devices import SIMULATED_JOB, STAGES_THAT_BLOCK, RefusalCause


@click.group(commands=[storm])
def sim() -> None:
    """Make a simulated device misbehave."""


def _add_fault(kind: str, summary: str, *parameters: click.Parameter) -> None:
    @sim.command(kind.replace("_", "-"), help=summary, params=[click.Argument(["device"]), *parameters])
    @json_option
    @run_async
    async def inject(device: str, as_json: bool, **fields: Any) -> None:
        await call("InjectFault", name=device, kind=kind, **fields)
        print_json({"device": device, "kind": kind, **fields}) if as_json else show(f"{device}: {kind} done.")


_PORT = click.Option(["--port"], type=int, help="Default: every port.")

_add_fault(
    "fail_create",
    "Fail the next attempts to create a QP.",
    click.Option(["--errno"], default="ENOMEM", show_default=True),
    click.Option(["--count"], default=1, show_default=True),
)
_add_fault(
    "fragment",
    "Fail any unpooled ring above 4 KiB << MAX_ORDER.",
    click.Option(["--max-order"], default=3, show_default=True),
)
_add_fault(
    "mad_flood",
    "Deliver Traps of one class from one source.",
    click.Argument(["mgmt_class"], type=number, metavar="CLASS"),
    click.Option(["--count"], default=1000, show_default=True),
    click.Option(["--source-lid"], default=1, show_default=True),
    _PORT,
)
_STAGE = click.Option(["--stage"], type=click.Choice(STAGES_THAT_BLOCK), help="Default: every call that can block.")
_add_fault("hang", "Make holders' calls to the device hang until it is restored.", _STAGE)
_add_fault(
    "slow",
    "Make holders' calls to the device slow.",
    click.Option(["--seconds"], default=1.0, show_default=True),
    _STAGE,
)
_add_fault(
    "refuse",
    "Record a made-up incident, as if a program had died of it.",
    click.Option(["--cause"], type=click.Choice(get_args(RefusalCause)), default="memlock", show_default=True),
    click.Option(["--cgroup"], default=SIMULATED_JOB, show_default=True, help="Where it ran, which names its job."),
    click.Option(["--count"], default=1, show_default=True),
)
_add_fault("port_down", "Take the device's ports down.", _PORT)
_add_fault("port_up", "Bring the device's ports up.", _PORT)
_add_fault("remove", "Remove the device.")
_add_fault("rename", "Rename the device, as udev does.", click.Argument(["new_name"]))
_add_fault("restore", "Clear every fault, and bring a removed device back.")
