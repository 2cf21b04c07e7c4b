"""Metric families, as prometheus-client takes them."""

import functools
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

MAX_FAMILIES_REMEMBERED = 128

Samples = Iterable[tuple[tuple[str, ...], float]]


class _Collected(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def text_of(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Collected(families))


def family(name: str, description: str, labels: tuple[str, ...], samples: Samples, prefix: str = "rdmad_") -> Metric:
    """A label's value must be text that can be encoded, as that of `printable` is."""
    made = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(
        prefix + name, description, labels=labels
    )
    for values, value in samples:
        made.add_metric(values, value)
    return made


@functools.lru_cache(MAX_FAMILIES_REMEMBERED)
def _lines_of(
    name: str, description: str, labels: tuple[str, ...], series: tuple[tuple[str, ...], ...], prefix: str
) -> tuple[bytes, list[bytes]]:
    """The heading, and each sample's line up to its value."""
    lines = text_of([family(name, description, labels, ((each, 0) for each in series), prefix)]).splitlines(
        keepends=True
    )
    return b"".join(lines[: -len(series)]), [each.removesuffix(b"0.0\n") for each in lines[-len(series) :]]


def steady_text(name: str, description: str, labels: tuple[str, ...], samples: Samples, prefix: str) -> bytes:
    """For one or more whole numbers, whose labels seldom change. Those are slow to write, so that is done once."""
    series, values = zip(*samples, strict=True)
    heading, starts = _lines_of(name, description, labels, series, prefix)
    return heading + b"".join([b"%b%d\n" % each for each in zip(starts, values, strict=True)])


def single(name: str, description: str, value: float) -> Metric:
    return family(name, description, (), [((), value)])
