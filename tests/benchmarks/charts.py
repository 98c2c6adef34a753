"""Pictures from recorded results. Every axis of a figure starts at zero."""

import textwrap

from matplotlib.figure import Figure

from tests.benchmarks import report
from tests.benchmarks.rivals import FAIR_FLOOR, FLOOR, NO_PIPELINE

_NOT_A_CHOICE = FLOOR, FAIR_FLOOR, NO_PIPELINE  # Yardsticks, not pools that a user would pick.
_BLUE, _GREY = "#0072b2", "#a0a6ad"
# Told apart by marker as well as by colour, and hollow so that equal values all show.
_LINES = [(_BLUE, "o"), ("#009e73", "s"), ("#e69f00", "D"), ("#d55e00", "^"), ("#555555", "v")]


def draw(results, directory):
    """Write each picture that has rows in the results."""
    directory.mkdir(parents=True, exist_ok=True)
    pictures = {
        "headline": (_headline, ["tasks", "headline"]),
        "scaling": (_scaling, ["scaling"]),
    }
    for name, (plot, suites) in pictures.items():
        rows = [
            r for r in results["rows"] if r["suite"] in suites and r["chart"] and "samples" in r
        ]
        if rows:
            figure, caption = plot(rows)
            for axes in figure.axes:
                axes.spines[["top", "right"]].set_visible(False)
            figure.supxlabel(_footnote(results, caption), fontsize=9, color="#444444")
            figure.savefig(directory / f"{name}.png", dpi=130)


def _footnote(results, caption):
    machine = results["machine"]
    versions = [f"{name} {machine['versions'][name]}" for name in ("SQLAlchemy", "Postgres")]
    text = f"{caption} {', '.join(versions)}, psycopg; {report.hardware(machine)}."
    warning = f"\n{report.QUICK_WARNING}" if results["quick"] else ""
    return textwrap.fill(text.replace("`", ""), 150) + warning


def _headline(rows):
    figure = Figure(figsize=(11, 1 + 2.3 * ((len(rows) + 1) // 2)), layout="constrained")
    figure.get_layout_engine().set(hspace=0.08, wspace=0.04)
    for number, row in enumerate(rows, 1):
        axes = figure.add_subplot((len(rows) + 1) // 2, 2, number)
        metric = row["chart"]["metric"]
        names = [name for name in row["contenders"] if name not in _NOT_A_CHOICE]
        label, show = row["chart"]["label"], report.METRICS[metric][1]
        medians = [report.median(row, name, metric) for name in names]
        bars = axes.barh(names, medians, color=[_BLUE] + [_GREY] * (len(names) - 1))
        axes.bar_label(bars, [show(value) for value in medians], padding=3)
        axes.set(xlim=(0, max(medians) * 1.25), xticks=[])
        axes.invert_yaxis()
        axes.set_title(
            row["title"][0].upper() + row["title"][1:], fontsize=10, fontweight="bold", loc="right"
        )
        axes.set_xlabel(f"{label} ({'more' if metric == 'rate' else 'less'} is better)")
    return figure, (
        "Medians. Each panel has its own linear scale from zero. Pools check liveness unless"
        ' marked. "1 ms" is the round trip to the server; other panels are on loopback.'
    )


def _scaling(rows):
    figure = Figure(figsize=(11, 4.8), layout="constrained")
    done, failed = figure.subplots(1, 2)
    workers = [row["chart"]["workers"] for row in rows]
    for name, (colour, marker) in zip(rows[0]["contenders"], _LINES, strict=True):
        style = {"color": colour, "marker": marker, "markerfacecolor": "none", "clip_on": False}
        errors = [report.median(row, name, "error_rate") for row in rows]
        done.plot(workers, [report.median(row, name, "rate") for row in rows], **style)
        failed.plot(workers, errors, label=name, **style)
    for axes, title in (done, "Tasks done per second"), (failed, "Tasks failed per second"):
        axes.set_xscale("log", base=2)
        axes.set_xticks(workers, map(str, workers))
        axes.set(xlabel="busy worker processes (log scale)", ylim=(0, max(1, axes.get_ylim()[1])))
        axes.set_title(title, fontweight="bold")
        axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=len(_LINES), frameon=False)
    return figure, rows[0]["method"]
