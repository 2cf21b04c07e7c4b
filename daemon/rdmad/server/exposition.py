"""Metric families, as prometheus-client writes them."""

import functools
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

MAX_FAMILIES_REMEMBERED = 256

Labels = tuple[str, ...]
Samples = Iterable[tuple[Labels, float]]


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def text_of(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(families))


@functools.lru_cache(MAX_FAMILIES_REMEMBERED)
def _lines_of(name: str, description: str, labels: Labels, series: tuple[Labels, ...]) -> tuple[bytes, list[bytes]]:
    """The heading, and each sample's line up to its value. Labels are slow to write, and seldom change."""
    made = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, description, labels=labels)
    for each in series:
        made.add_metric(each, 0)
    lines = text_of([made]).split(b"\n")[:-1]
    first = len(lines) - len(series)
    return b"\n".join([*lines[:first], b""]), [each.removesuffix(b"0.0") for each in lines[first:]]


def family(name: str, description: str, labels: Labels, samples: Samples, prefix: str = "rdmad_") -> bytes:
    """A label's value must be `printable`."""
    values = dict(samples)
    heading, starts = _lines_of(prefix + name, description, labels, tuple(values))
    lines = [b"%b%a\n" % (start, +value) for start, value in zip(starts, values.values(), strict=True)]  # +True is 1.
    return heading + b"".join(lines)


def single(name: str, description: str, value: float) -> bytes:
    return family(name, description, (), [((), value)])
