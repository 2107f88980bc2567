"""Draws the results: for each precision, panels of speed-up, start-up time and peak memory."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.results import Results, Row

# Label and colour. The colours stay apart under the common kinds of colour blindness.
_STYLES = {
    "eager": ("eager", "#8c8c8c"),
    "eager_malloc": ("eager, malloc tuned", "#c7c7c7"),
    "inductor": ("torch.compile", "#e69f00"),
    "inductor_malloc": ("torch.compile, malloc tuned", "#f3cf80"),
    "inductor_graphs": ("torch.compile, CUDA graphs", "#d55e00"),
    "inductor_autotune": ("torch.compile, max-autotune", "#7a3500"),
    "agspeed": ("agspeed_oss", "#0072b2"),
    "agspeed_warm": ("agspeed_oss, warm cache", "#8fc1e0"),
    "no_routines": ("agspeed_oss, routine choice off", "#009e73"),
    "no_layout": ("agspeed_oss, layout choice off", "#8fd4c1"),
    "no_pool": ("agspeed_oss, buffer pool off", "#cc79a7"),
    "no_fusion": ("agspeed_oss, fusion off", "#e8c4d8"),
    "no_rewrites": ("agspeed_oss, rewrites off", "#3b3b3b"),
}

# Title, number format, and the figure to draw.
_PANELS: list[tuple[str, str, Callable[[Row, str], float]]] = [
    ("speed-up over eager (higher is better)", "{:.2f}x", Row.speedup),
    ("start-up, s", "{:.0f}", lambda row, arm: max(row.arms[arm].start_s, 0)),
    ("peak memory, MB", "{:.0f}", lambda row, arm: row.arms[arm].peak_mb),
]


def draw(results: Results, path: Path) -> None:
    groups, arms = results.by_precision(), results.arms
    heights = [0.7 + 0.17 * len(rows) * (len(arms) + 1) for rows in groups.values()]
    figure = Figure(figsize=(11, 0.8 + sum(heights)), layout="constrained")
    grid = figure.subplots(
        len(groups), 3, squeeze=False, sharey="row", width_ratios=[2, 1, 1], height_ratios=heights
    )
    for panels, (precision, rows) in zip(grid, groups.items(), strict=True):
        for axes, (title, form, value) in zip(panels, _PANELS, strict=True):
            axes.set_title(f"{precision}: {title}", loc="left", fontsize=10)
            _draw_bars(axes, rows, arms, form, value)
        panels[0].axvline(1, color="black", linewidth=0.6, zorder=0)
        panels[0].set_yticks(range(len(rows)), [row.workload for row in rows])
        panels[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.suptitle(f"Median training step, with quartiles where recorded. {results.caption}", fontsize=10)
    legend = [Patch(label=label, color=colour) for label, colour in map(_style, arms)]
    figure.legend(handles=legend, loc="outside lower center", ncols=min(len(arms), 4), frameon=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot write the chart {path}: {error}") from None


def _draw_bars(
    axes: Axes, rows: list[Row], arms: list[str], form: str, value: Callable[[Row, str], float]
) -> None:
    thickness = 1 / (len(arms) + 1)
    for index, row in enumerate(rows):
        for place, arm in enumerate(arms):
            y = index + (place - (len(arms) - 1) / 2) * thickness
            if row.counts(arm):
                end = value(row, arm)
                text = form.format(end)
                axes.barh(y, end, thickness * 0.9, color=_style(arm)[1])
                found, eager_ms = row.arms[arm], row.arms["eager"].ms
                if value is Row.speedup and found.q1_ms and found.q3_ms:
                    end = eager_ms / found.q1_ms
                    axes.plot([eager_ms / found.q3_ms, end], [y, y], color="black", linewidth=1)
            else:
                end, text = 0, "void" if arm in row.arms else "failed" if arm in row.failed else "not run"
            label = axes.annotate(text, (end, y), (3, 0), textcoords="offset points", va="center", size=8)
            label.set_bbox({"facecolor": "white", "edgecolor": "none", "pad": 0.3})
    axes.margins(x=0.18)
    axes.set_xlim(left=0)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def _style(arm: str) -> tuple[str, str]:
    return _STYLES.get(arm, (arm, "#009e73"))
