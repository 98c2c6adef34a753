"""Markdown from recorded results. Nothing here measures."""

import itertools
import statistics


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.{max(0, 3 - len(str(int(seconds * scale))))}f} {unit}"


_count = "{:,.0f}".format

# A label and a format for each figure. Only for the rate is more better.
METRICS = {
    "rate": ("per second", _count),
    "time": ("time", _duration),
    "worst_wait": ("worst wait", _duration),
    "latency": ("time per task", _duration),
    "cpu": ("CPU per task", _duration),
    "errors": ("errors", _count),
    "memory": ("memory growth", lambda size: f"{size / 1024:,.0f} KiB"),
    "blocks": ("blocks gained", _count),
    "import": ("import", _duration),
    "create_engine": ("`create_engine`", _duration),
    "first_checkout": ("first checkout", _duration),
    "fork": ("fork", _duration),
    "exit": ("exit", _duration),
}
QUICK_WARNING = "Quick run: these figures only show that the benchmarks work."

_COLUMNS = ["load", "measure", "SmartPool", "peer", "peer's figure", "ratio", "target", "met"]
_LEGEND = """\
Postgres is on loopback with SCRAM passwords, and shares the cores with its clients. Rivals take
turns in rotating order. Pools check liveness unless marked. The floor is a pool that only pops and
appends a list, behind a bare gate when threads outnumber its cap. The fair floor adds only
a first-come, first-served queue. Figures are medians over the
rounds. A ratio is the median of the rounds' ratios, with their range; above 1, SmartPool is better.
Where several peers qualify, the best is shown. Errors in brackets are totals over the rounds, and a
row with any for SmartPool meets no target."""


def values(row, name, metric):
    return [sample[metric] for sample in row["samples"][name]]


def median(row, name, metric):
    return statistics.median(values(row, name, metric))


def hardware(machine):
    return f"{machine['cpu']}, {machine['cores']} cores, {machine['memory_gib']} GiB"


def lines(results, rows):
    """The whole report. Each row's lines come as soon as `rows` yields it."""
    machine = results["machine"]
    if results["quick"]:
        yield f"**{QUICK_WARNING}**\n"
    yield f"- {hardware(machine)}, {machine['system']}"
    yield "- " + ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
    yield f"- Load average at the start: {machine['load_average']:.1f}\n\n{_LEGEND}"
    for suite, suite_rows in itertools.groupby(rows, lambda row: row["suite"]):
        yield f"\n## {suite}\n"
        titles_by_method = {}
        for row in suite_rows:
            if not titles_by_method:
                columns = _COLUMNS if row["checks"] else ["tasks/s", *row["contenders"]]
                yield from (_line(columns), _line(["---"] * len(columns)))
            for number, cells in enumerate(_cells(row)):
                yield _line(["" if number else row["title"], *cells])
            titles_by_method.setdefault(_method(row), []).append(row["title"])
        yield ""
        for method, titles in titles_by_method.items():
            yield f"- **{'; '.join(titles)}.** {method}"


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _method(row):
    length = f" of {row['seconds']:g} s" if row["seconds"] else ""
    return f"{row['method']} Rounds{length}: {row['rounds']}."


def _cells(row):
    if "failure" in row:
        return [[f"**not measured: {row['failure']}**"]]
    if not row["checks"]:
        return [[_figure(row, name, "rate") for name in row["contenders"]]]
    ours = row["contenders"][0]
    return [(_ratio if "peers" in check else _limit)(row, ours, **check) for check in row["checks"]]


def _ratio(row, ours, metric, peers, at_least):
    more_is_better = metric == "rate"
    peer = (max if more_is_better else min)(peers, key=lambda name: median(row, name, metric))
    pairs = zip(values(row, ours, metric), values(row, peer, metric), strict=True)
    ratios = [_divide(*pair if more_is_better else reversed(pair)) for pair in pairs]
    ratio = statistics.median(ratios)
    return [
        METRICS[metric][0],
        _figure(row, ours, metric),
        peer,
        _figure(row, peer, metric),
        f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        *(["", ""] if at_least is None else _verdict(row, f"{at_least:.3g}x", ratio >= at_least)),
    ]


def _limit(row, ours, metric, at_most):
    label, show = METRICS[metric]
    worst = max(values(row, ours, metric))
    label += ", worst round" if row["rounds"] > 1 else ""
    verdict = _verdict(row, f"at most {show(at_most)}", worst <= at_most)
    return [label, show(worst), "", "", "", *verdict]


def _divide(top, bottom):
    return top / bottom if bottom else float("inf" if top else "nan")


def _verdict(row, target, reached):
    return [target, "yes" if reached and not _errors(row, row["contenders"][0]) else "**no**"]


def _errors(row, name):
    return sum(sample.get("errors", 0) for sample in row["samples"][name])


def _figure(row, name, metric):
    figure, errors = METRICS[metric][1](median(row, name, metric)), _errors(row, name)
    return f"{figure} ({errors:,} errors)" if errors else figure
