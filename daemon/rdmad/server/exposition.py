"""Metric families, as prometheus-client takes them."""

from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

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


def single(name: str, description: str, value: float) -> Metric:
    return family(name, description, (), [((), value)])
