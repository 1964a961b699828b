"""Results as a chart: a panel for each workload, with a bar for each contender."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness.report import figure, median
from benchmarks.harness.runner import Result

_COLOURS = {"ours": "#1f6fb4", "peer": "#9aa0a6", "ceiling": "#e3e5e8"}
_COLUMNS = 2


def draw(results: Sequence[Result]) -> Figure:
    workloads = {result.workload.name: result.workload for result in results}
    rows = -(-len(workloads) // _COLUMNS)
    chart = Figure((10, 2.2 * rows), layout="constrained")
    for place, workload in enumerate(workloads.values(), start=1):
        shown = [result for result in results if result.workload == workload and median(result)]
        rates = [median(result) or 0 for result in shown]
        panel = chart.add_subplot(rows, _COLUMNS, place)
        bars = panel.barh(
            [result.contender.title.replace("`", "") for result in shown],
            rates,
            color=[_COLOURS[result.contender.role] for result in shown],
        )
        panel.bar_label(bars, list(map(figure, rates)), padding=3)
        panel.set_title(f"{workload.name}, {workload.unit}", loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.22)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    return chart


def as_svg(results: Sequence[Result]) -> str:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "benchmarks"}):
        draw(results).savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return text.getvalue()
