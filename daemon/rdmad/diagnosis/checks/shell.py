"""What stands in the way of programs that are started from the shell in which `doctor` runs."""

from collections.abc import Iterator

from rdmad.diagnosis.check import Check
from rdmad.diagnosis.checks import errors, software
from rdmad.diagnosis.findings import COMFORTABLE_MEMLOCK_BYTES, Finding
from rdmad.diagnosis.snapshot import Snapshot
from rdmad.protocol.text import size_text


def _rule(node: Snapshot) -> Iterator[Finding]:
    if not (shell := node.shell):
        return
    if shell.memlock_bytes is not None and shell.memlock_bytes < COMFORTABLE_MEMLOCK_BYTES:
        text = f"Jobs started from this shell can pin only {size_text(shell.memlock_bytes)}."
        fix = "Set memlock to unlimited in /etc/security/limits.conf, or LimitMEMLOCK=infinity on the parent unit."
        yield Finding("memlock_low", "warning", "this shell", text, fix, "job")
    if verbs := shell.verbs:
        yield from (
            software.closed_to("you", file, "failure", "job") for file in verbs.files.values() if not file.can_open
        )
        yield from software.missing_providers(verbs, node.devices, "job")
    yield from errors.stuck(node)
    # Somebody who watches for a second wants to hear of every error in it.
    for subject, counted in shell.counters.items():
        yield from errors.rising(subject, counted, any_rise_counts=True)


CHECK = Check(
    "this shell", ("memlock_low", "device_permission", "provider_missing", "errors_rising", "device_stuck"), _rule
)
