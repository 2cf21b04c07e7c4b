"""Where `rdmactl` starts. A `run` with no options has nothing to parse, and so does not wait for click to load."""

import os
import sys


class ExitAtOnce(SystemExit):
    """For a command that may have left a thread stuck in a driver, which an exit would wait for. Nothing is flushed."""


def main() -> None:
    match sys.argv[1:]:
        case ["run", "--", program, *arguments] | ["run", program, *arguments] if not program.startswith("-"):
            from rdmad.cli.launch import launch, preload_variables

            launch((program, *arguments), preload_variables())
        case _:
            from rdmad.cli.main import main as parse_and_run

            try:
                parse_and_run()
            except ExitAtOnce as end:
                os._exit(int(end.args[0]))
