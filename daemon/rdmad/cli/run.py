"""The options of `rdmactl run`."""

import click

from rdmad.cli.launch import launch, preload_variables, require_library

MAX_DEPTH = 1 << 24  # As a grant's, whose module is too slow to load for every rank.
MAX_INLINE_BYTES = 1 << 16
MAX_RIDE_OUT_SECONDS = 3600


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--quiet", is_flag=True, help="Write nothing to standard error. The daemon still hears of refusals.")
@click.option(
    "--inline",
    type=click.IntRange(1, MAX_INLINE_BYTES),
    metavar="BYTES",
    help="Give QPs up to this much inline data, where the device has less.",
)
@click.option(
    "--max-depth",
    type=click.IntRange(1, MAX_DEPTH),
    metavar="N",
    help="Make every deeper QP elastic, to rehearse a shortage.",
)
@click.option(
    "--ride-out",
    type=click.IntRange(1, MAX_RIDE_OUT_SECONDS),
    metavar="SECONDS",
    help="Lengthen each RC QP's timeout, so that it outlasts this long with its packets lost.",
)
@click.option(
    "--print-env", is_flag=True, help="Print the variables that do it, for a launcher to set, and run nothing."
)
@click.argument("command", nargs=-1)
def run(
    quiet: bool,
    inline: int | None,
    max_depth: int | None,
    ride_out: int | None,
    print_env: bool,
    command: tuple[str, ...],
) -> None:
    """Run an unmodified verbs program, with queues that fit, its memlock limit raised, and failures explained."""
    if print_env == bool(command):
        raise click.UsageError("give either a command or --print-env")
    variables = preload_variables(quiet, inline, max_depth, ride_out)
    if print_env:
        require_library()
        click.echo("\n".join(f"{name}={value}" for name, value in variables.items()))
    else:
        launch(command, variables)
