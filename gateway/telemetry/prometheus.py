"""OpenTelemetry's metric data in Prometheus's text format, under the names a collector gives."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from opentelemetry.sdk.metrics.export import Histogram, HistogramDataPoint, Metric, Sum
from opentelemetry.util.types import Attributes

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_UNITS = {"s": "_seconds", "By": "_bytes"}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(metrics: Sequence[Metric]) -> bytes:
    return "".join(line for metric in metrics for line in _lines(metric)).encode()


def _lines(metric: Metric) -> Iterator[str]:
    data = metric.data
    name, kind = metric.name.replace(".", "_") + _UNITS.get(metric.unit or "", ""), "gauge"
    if isinstance(data, Histogram):
        kind = "histogram"
    elif isinstance(data, Sum):
        name, kind = f"{name}_total", "counter"
    yield f"# HELP {name} {metric.description}\n# TYPE {name} {kind}\n"
    for point in data.data_points:
        labels = _labels(point.attributes)
        braced = f"{{{labels[:-1]}}}" if labels else ""
        if isinstance(point, HistogramDataPoint):
            bounds = (*point.explicit_bounds, "+Inf")
            for bound, count in zip(bounds, accumulate(point.bucket_counts), strict=True):
                yield f'{name}_bucket{{{labels}le="{bound}"}} {count}\n'
            yield f"{name}_sum{braced} {point.sum}\n{name}_count{braced} {point.count}\n"
        elif hasattr(point, "value"):
            yield f"{name}{braced} {point.value}\n"


def _labels(attributes: Attributes) -> str:
    """Each is followed by a comma."""
    return "".join(
        f'{name.replace(".", "_")}="{str(value).translate(_ESCAPES)}",'
        for name, value in (attributes or {}).items()
    )
