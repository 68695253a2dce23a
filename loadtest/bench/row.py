"""The input and the result of one row of the benchmark."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loadtest.command import Figure


class RunLength(NamedTuple):
    quick: bool

    def seconds(self, full_s: float) -> float:
        return full_s / 3 if self.quick else full_s

    def rounds(self, full: int) -> range:
        return range(1 if self.quick else full)


@dataclass
class Panel:
    """One plot. If its x values are names it is drawn as bars, otherwise as lines."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[Any, float]]]
    log_x: bool = False
    log_y: bool = False


@dataclass
class Result:
    figures: list[Figure]
    panels: list[Panel] = field(default_factory=list)


def at_most(name: str, ratio: float, limit: float, detail: str) -> Figure:
    met = math.isfinite(ratio) and ratio <= limit
    return Figure(name, f"{ratio:.2f} {detail}", f"at most {limit:g}", met)


def at_least(name: str, ratio: float, limit: float, detail: str) -> Figure:
    met = math.isfinite(ratio) and ratio >= limit
    return Figure(name, f"{ratio:.2f} {detail}", f"at least {limit:g}", met)
