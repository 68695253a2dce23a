"""Keeps the latest result of every row, as JSON, a Markdown table and charts."""

import math
import os
import platform
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from loadtest.bench.row import Panel, Result
from loadtest.command import Figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def record(folder: Path, name: str, title: str, result: Result, quick: bool) -> None:
    """Replace this row's result and keep the others."""
    folder.mkdir(parents=True, exist_ok=True)
    entry = {
        "title": title,
        "at": datetime.now(UTC).isoformat(timespec="seconds"),
        "quick": quick,
        "machine": f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}",
        "figures": [figure._asdict() for figure in result.figures],
        "panels": result.panels,
    }
    store = folder / "results.json"
    try:
        entries = orjson.loads(store.read_bytes())
    except (FileNotFoundError, orjson.JSONDecodeError):
        entries = {}
    entries[name] = entry
    store.write_bytes(orjson.dumps(entries, option=orjson.OPT_INDENT_2))
    (folder / "results.md").write_text(markdown(entries), encoding="utf-8")
    if result.panels:
        draw(result.panels, folder / f"{name}.png")


def markdown(entries: dict[str, Any]) -> str:
    lines = ["# Benchmark results", ""]
    for name, entry in entries.items():
        length = ", shortened by `--quick`" if entry["quick"] else ""
        lines += [f"## {name}", "", f"{entry['title']}.", ""]
        lines += [f"{entry['at']} on {entry['machine']}{length}.", ""]
        lines += ["| Measure | Figure | Target | |", "|---|---|---|---|"]
        for figure in (Figure(**fields) for fields in entry["figures"]):
            value = " ".join(figure.value.replace("|", "\\|").split())
            lines.append(f"| {figure.name} | {value} | {figure.target} | {figure.verdict} |")
        lines += ["", f"![{name}]({name}.png)", ""] if entry["panels"] else [""]
    return "\n".join(lines)


def draw(panels: list[Panel], path: Path) -> None:
    from matplotlib.figure import Figure as Canvas  # Slow to import, and few callers draw.

    width = 9 if len(panels) == 1 else 5 * len(panels)
    canvas = Canvas(figsize=(width, 4), dpi=120, layout="constrained")
    for panel, axes in zip(panels, canvas.subplots(1, len(panels), squeeze=False)[0], strict=True):
        first_x = next(iter(panel.series.values()))[0][0]
        (_bars if isinstance(first_x, str) else _lines)(axes, panel)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        axes.spines[["top", "right"]].set_visible(False)
        if panel.log_y:
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if len(panel.series) > 1:
            axes.legend(frameon=False, fontsize="small")
    canvas.savefig(path)


def _bars(axes: "Axes", panel: Panel) -> None:
    width = 0.8 / len(panel.series)
    for offset, (label, points) in enumerate(panel.series.items()):
        places = [index - 0.4 + width * (offset + 0.5) for index in range(len(points))]
        bars = axes.bar(
            places, [y if math.isfinite(y) else 0 for _, y in points], width, label=label
        )
        values = [f"{y:,.0f}" if math.isfinite(y) else "failed" for _, y in points]
        axes.bar_label(bars, values, fontsize="small")
        axes.set_xticks(range(len(points)), [x for x, _ in points])


def _lines(axes: "Axes", panel: Panel) -> None:
    for label, points in panel.series.items():
        xs, ys = zip(*points, strict=True)
        axes.plot(xs, ys, marker="o" if len(points) < 30 else "", label=label)
        if panel.log_x:
            axes.set_xscale("log", base=2)
            axes.set_xticks(xs, map(str, xs))
    axes.grid(axis="y", alpha=0.3)
