"""Results as tables, as JSON and as a chart."""

import importlib.util
import json
import math
import os
import platform
import statistics
from dataclasses import asdict
from pathlib import Path

from tools.benchmarks.lab import Comparison, callers_settings

OURS, THEIRS, FLOOR = "#1f6feb", "#9aa4b2", "#d8dee4"


def summary(comparison: Comparison) -> dict:
    def middle(values: list[int]) -> int | None:
        return statistics.median_low(values) if values else None

    results = [
        {
            "name": result.name,
            "median": result.median,
            "values": result.values,
            "requests": middle(result.requests),
            "moved_bytes": middle(result.moved_bytes),
            "peak_memory": result.peak_memory or None,
            "cpu": [statistics.median(part) for part in zip(*result.cpu, strict=True)],
        }
        for result in comparison.results.values()
        if result.values
    ]
    targets = [
        asdict(target)
        | {"met": (target.at_least or -math.inf) <= target.measured <= (target.at_most or math.inf)}
        for target in comparison.targets
        if not math.isnan(target.measured)
    ]
    failures = {each.name: each.failure for each in comparison.results.values() if each.failure}
    return asdict(comparison) | {"results": results, "targets": targets, "failures": failures}


def tables(comparisons: list[dict]) -> str:
    return "\n".join(_table(comparison) for comparison in comparisons)


def save(folder: Path, scenario: str, comparisons: list[dict], order: list[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "results.json"
    scenarios = _scenarios(folder) | {scenario: comparisons}
    scenarios = {name: scenarios[name] for name in order if name in scenarios}
    path.write_text(json.dumps({"machine": _machine(), "scenarios": scenarios}, indent=1) + "\n")
    (folder / "results.md").write_text(tables(_saved(folder)))


def draw(folder: Path) -> None:
    """Draw the chart of the results that are saved in a folder, if matplotlib is installed."""
    everything = _saved(folder)
    charted = [comparison for comparison in everything if comparison["chart"]]
    if importlib.util.find_spec("matplotlib"):
        _chart(charted or everything, folder / "chart.svg")


def _scenarios(folder: Path) -> dict[str, list[dict]]:
    path = folder / "results.json"
    return json.loads(path.read_text())["scenarios"] if path.exists() else {}


def _saved(folder: Path) -> list[dict]:
    return [comparison for found in _scenarios(folder).values() for comparison in found]


def _table(comparison: dict) -> str:
    def mib(count: int | None) -> str:
        return f"{count / 2**20:,.{1 if count < 10 << 20 else 0}f}" if count else ""

    size = comparison.get("size")
    header = ["", f"Median, {comparison['unit']}", "Range"]
    header += ["GB/s", "Deciding, user", "Deciding, system", "All processes"] if size else []
    header += ["Requests", "MiB moved", "Peak MiB"]
    rows = []
    for result in comparison["results"]:
        low, high = min(result["values"]), max(result["values"])
        spread = f"{_number(low)} to {_number(high)}" if len(result["values"]) > 1 else ""
        rates = _rates(result, size) if size else []
        requests = f"{result['requests']:,}" if result["requests"] else ""
        costs = requests, mib(result["moved_bytes"]), mib(result["peak_memory"])
        rows.append([result["name"], _number(result["median"]), spread, *rates, *costs])
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = [f"| {' | '.join(row)} |" for row in zip(*padded, strict=True)]
    if lines:
        lines.insert(1, "|" + "|".join("-" * (len(column[0]) + 2) for column in padded) + "|")
    notes = [f"- {name} **failed**: {why}" for name, why in comparison.get("failures", {}).items()]
    for target in comparison["targets"]:
        bound = "at least" if target["at_least"] else "at most"
        limit, unit = target["at_least"] or target["at_most"], target["unit"]
        verdict = "" if target["met"] else ", **missed**"
        notes.append(
            f"- {target['what']}: **{_number(target['measured'])}{unit}** "
            f"(target: {bound} {limit:g}{unit}{verdict})"
        )
    parts = [f"### {comparison['title']}", comparison.get("note")]
    return "\n\n".join(filter(None, [*parts, "\n".join(lines), "\n".join(notes)])) + "\n"


def _rates(result: dict, size: int) -> list[str]:
    """Return the cells for GB/s, and for the CPU seconds that each GiB took."""
    cpu = [_number(seconds / size * 2**30) for seconds in result["cpu"]]
    return [_number(size / result["median"] / 1e9), *(cpu if any(result["cpu"]) else [""] * 3)]


def _number(value: float) -> str:
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def _machine() -> dict:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "")
    return {
        "cpu": model or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "python": platform.python_version(),
        "settings": callers_settings(),
    }


def _chart(comparisons: list[dict], path: Path) -> None:
    # Imported here because a host that runs from a bundle may have no matplotlib.
    import matplotlib
    from matplotlib.figure import Figure

    comparisons = [comparison for comparison in comparisons if comparison["results"]]
    if not comparisons:
        return
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "snapfs", "font.size": 9})
    heights = [len(comparison["results"]) + 1.5 for comparison in comparisons]
    figure = Figure(figsize=(8, 0.24 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(comparisons), squeeze=False, height_ratios=heights)[:, 0]
    for panel, comparison in zip(panels, comparisons, strict=True):
        results = sorted(comparison["results"], key=lambda result: -result["median"])
        names = [result["name"].replace("`", "") for result in results]
        colours = [
            OURS if name.startswith("snapfs") else FLOOR if name == "floor" else THEIRS
            for name in names
        ]
        bars = panel.barh(names, [result["median"] for result in results], color=colours)
        labels = [f"{_number(result['median'])} {comparison['unit']}" for result in results]
        panel.bar_label(bars, labels, padding=3)
        title = comparison["title"].replace("`", "").replace("*", "")
        panel.set_title(title, loc="left", fontweight="bold", fontsize=10)
        panel.margins(x=0.1, y=0.02)
        panel.xaxis.set_visible(False)
        panel.tick_params(length=0)
        panel.spines[:].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
