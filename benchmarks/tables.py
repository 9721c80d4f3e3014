"""Writes the manual's tables from the results files.

    python -m benchmarks.tables [FILE ...]

Any files that are named, such as the results of a run on another machine, are first merged into ours. In a page,
a table stands between `<!-- table: NAME -->` and `<!-- end -->`, where NAME is a key of TABLES.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.results import EARLIER, ROOT, Figure, Measure

Results = dict[str, list[Figure]]  # By device.
Rows = list[list[str]]  # The first is the heading.

DEVICES = {"cuda": "GPU", "cpu": "CPU"}
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in ("performance", "capture", "explorer"))]
TABLE = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
ELSEWHERE = ("capture", "viewer")  # The groups that other pages show.
SINGLE = ("lengths", "generation", "explorer", "overheads", "ways", *ELSEWHERE)  # Those not from `benchmarks.run`.
SEED = re.compile(r"seed\d+")
WIDE = re.compile(rf"{SEED.pattern}|single|batch")  # Groups with too many members to list.
BEST = "torch best"  # For each workload, the faster of these two:
BEST_OF = ("torch default", "torch reduce-overhead")
RIVALS = {
    "eager": "eager",
    BEST: "`torch.compile`",
    "torch default": "their `default`",
    "torch reduce-overhead": "their `reduce-overhead`",
    "torch max-autotune": "their `max-autotune`",
    "torch dynamic": "`torch.compile(dynamic=True)`",
    "our max-autotune": "our `max-autotune`",
    "our no-cudagraphs": "ours without CUDA graphs",
}
UNITS = {
    "milliseconds": "ms",
    "microseconds": "µs",
    "seconds": "s",
    "megabytes": "MB",
    "models": "models",
    "tokens_per_second": "tokens a second",
}
HEADLINES = {
    "kernel": "Fused kernels",
    "product": "Matrix products with their neighbours",
    "attention": "Variants of attention",
    "float32": "Transformers in float32",
    "infer": "Inference on a batch",
    "train": "Training steps",
}
GOALS = {  # For the mean speed-up over `torch.compile`.
    "cuda": {"kernel": "1.4", "latency": "1.5", "infer": "1.4", "train": "1.3"}
    | {"product": "2.2", "attention": "2.5", "float32": "2.2"},
    "cpu": {"kernel": "1.25", "latency": "1.05", "infer": "1.05", "train": "1.05"},
}
MEMORY_GOAL = 1.1


def number(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio >= 10 else f"{ratio:.2f}"


def select(figures: Iterable[Figure], measure: Measure, rival: str, group: str = "") -> dict[str, Figure]:
    """By workload."""
    rivals = BEST_OF if rival == BEST else (rival,)
    found = [f for f in figures if f.measure == measure and f.rival in rivals and f.group not in SINGLE]
    if rival == BEST:  # The last for a workload wins.
        found.sort(key=lambda f: -(f.ratio or float("inf")))
    return {f.workload: f for f in found if group in ("", f.group)}


def groups_of(figures: Iterable[Figure]) -> list[str]:
    groups = dict.fromkeys(figure.group for figure in figures)
    return [group for group in groups if group not in SINGLE and not WIDE.fullmatch(group)]


def in_group(figures: list[Figure], measure: Measure, rival: str, group: str) -> list[Figure]:
    """Those that have a ratio. A figure for the whole group stands for all its members."""
    found = select(figures, measure, rival, group)
    whole = found.get(f"{group}/*")
    return [whole] if whole else [figure for figure in found.values() if figure.ratio]


def mean_ratio(figures: list[Figure], measure: Measure, rival: str, group: str) -> str:
    if not (found := in_group(figures, measure, rival, group)):
        return ""
    members = {figure.workload for figure in figures if figure.group == group} - {f"{group}/*"}
    is_partial = len(found) < len(members) and found[0].workload in members
    mean = statistics.geometric_mean(figure.ratio for figure in found if figure.ratio)
    return times(mean) + f" ({len(found)} of {len(members)})" * is_partial


def steps(device: str, everything: Results) -> Rows:
    """Each workload's time, and our speed-up over each rival."""

    def speed_up(figure: Figure | None) -> str:
        if figure and figure.ratio:
            return times(figure.ratio)
        return figure.theirs if figure and isinstance(figure.theirs, str) else ""

    rivals = ("eager", *BEST_OF, "torch max-autotune")
    columns = [select(everything[device], "milliseconds", rival) for rival in rivals]
    order = groups_of(everything[device])
    rows = [["Workload", "Ours, ms", *(f"Over {RIVALS[rival]}" for rival in rivals)]]
    listed = [(name, figure) for name, figure in columns[0].items() if figure.group in order]
    for name, figure in sorted(listed, key=lambda item: order.index(item[1].group)):
        ours = number(figure.ours) + " (no kernel generated)" * (figure.kernels == 0)
        rows.append([f"`{name}`", ours, *(speed_up(column.get(name)) for column in columns)])
    return rows


def means(device: str, everything: Results) -> Rows:
    figures = everything[device]
    columns: dict[str, tuple[Measure, str]] = {
        f"Over {RIVALS[rival]}": ("milliseconds", rival)
        for rival in ("eager", BEST, "torch max-autotune", "our max-autotune", "our no-cudagraphs")
    }
    columns["By device time, over their `default`"] = ("device_milliseconds", "torch default")
    rows = [[f"`{g}/*`", *(mean_ratio(figures, *column, g) for column in columns.values())] for g in groups_of(figures)]
    goals = ["Goal over `torch.compile`", *(GOALS[device].get(group, "") for group in groups_of(figures))]
    return [[*row[:3], goal, *row[3:]] for row, goal in zip([["Workloads", *columns], *rows], goals, strict=True)]


def untuned(everything: Results) -> Rows:
    """The wide benchmarks, with their worst cases."""
    rows = [["Programs", "Device", "Over", "Speed-up", "At 0.95 or more", "The worst", "Cold compile"]]
    for device, figures in everything.items():
        for group in filter(WIDE.fullmatch, dict.fromkeys(figure.group for figure in figures)):
            for rival in (BEST, "eager"):
                if ratios := {f.workload: f.ratio or 0 for f in in_group(figures, "milliseconds", rival, group)}:
                    worst, level = min(ratios, key=ratios.__getitem__), sum(x >= 0.95 for x in ratios.values())
                    cold = mean_ratio(figures, "compile_seconds", "torch default", group) * (rival == BEST)
                    mean = mean_ratio(figures, "milliseconds", rival, group)
                    spread = [f"{level} of {len(ratios)}", f"{times(ratios[worst])}, `{worst}`"]
                    rows.append([f"`{group}/*`", DEVICES[device], RIVALS[rival], mean, *spread, cold])
    return rows


def compiling(everything: Results) -> Rows:
    def cells(figures: list[Figure], measure: Measure, group: str) -> list[str]:
        """Every run includes eager, so our time beside it is the newest."""
        found = [*select(figures, measure, "eager", group).values()]
        if len(found) < len(select(figures, "milliseconds", "eager", group)):
            found = [*select(figures, measure, "torch default", group).values()] or found
            found = [figure for figure in found if figure.workload.endswith("/*")] or found
        ours = number(statistics.geometric_mean(float(figure.ours) for figure in found)) if found else ""
        return [ours, mean_ratio(figures, measure, "torch default", group)]

    rows = [["Workloads", "Device", "Ours with empty caches, s", "Speed-up", "Ours with warm caches, s", "Speed-up"]]
    for device, figures in everything.items():
        for group in groups_of(figures):
            found = cells(figures, "compile_seconds", group) + cells(figures, "warm_compile_seconds", group)
            rows += [[f"`{group}/*`", DEVICES[device], *found]] * any(found)
    return rows


def memory(everything: Results) -> Rows:
    """The workloads that miss the goal, even beside the mode of `torch.compile` that reserves most."""
    largest: dict[str, Figure] = {}
    for rival in BEST_OF:
        for name, figure in select(everything["cuda"], "reserved_megabytes", rival).items():
            largest[name] = max(figure, largest.get(name, figure), key=lambda f: f.ratio or 0)
    rows = [["Workload", "Ours, MB", "`torch.compile`, MB", "Ours over theirs"]]
    for name, figure in largest.items():
        if figure.ratio and 1 / figure.ratio > MEMORY_GOAL:
            rows.append([f"`{name}`", number(figure.ours), number(figure.theirs), times(1 / figure.ratio)])
    return rows


def singles(groups: Sequence[str], everything: Results) -> Rows:
    rows = [["Benchmark", "Device", "Unit", "Ours", "Beside", "Theirs"]]
    for device, figures in everything.items():
        for f in sorted((f for f in figures if f.group in groups), key=lambda f: groups.index(f.group)):
            beside = RIVALS.get(f.rival, f.rival)
            rows.append(
                [f"`{f.workload}`", DEVICES[device], UNITS[f.measure], number(f.ours), beside, number(f.theirs)]
            )
    return rows


def ways_in(everything: Results) -> Rows:
    rows = [["Way in", "Device", "First step, s", "A later step, µs", "In eager, µs"]]
    for device, figures in everything.items():
        firsts = {f.workload: f for f in figures if f.group == "ways" and f.measure == "seconds"}
        for f in (f for f in figures if f.workload in firsts and f.measure == "microseconds"):
            values = (firsts[f.workload].ours, f.ours, f.theirs)
            rows.append([f"`{f.workload}`", DEVICES[device], *map(number, values)])
    return rows


def labelled(group: str, headings: list[str], everything: Results) -> Rows:
    """For a page with no table of runs."""
    rows, last = [[*headings, "Measured at"]], None
    for figure in (figure for figure in everything["cpu"] if figure.group == group):
        name, run = figure.workload.partition("/")[2], figure.run
        values = [f"{number(value)} {UNITS[figure.measure]}" for value in (figure.ours, figure.theirs)]
        if figure.measure == "models":
            values = [f"{figure.ours} of {figure.theirs} models", ""]
        where = "The same" if run == last else f"{run.commit} on {run.date}; {run.hardware}; {run.software}"
        rows.append([name[0].upper() + name[1:], *values, where])
        last = run
    return rows


def in_ranges(workloads: Iterable[str]) -> list[str]:
    """Of a seed's programs that follow each other, only the first and the last are named."""
    ranges: list[list[str]] = []
    for name in dict.fromkeys(workloads):
        group, _, number = name.partition("/")
        if ranges and number.isdigit() and ranges[-1][-1] == f"{group}/{int(number) - 1}":
            ranges[-1][1:] = [name]
        else:
            ranges.append([name])
    return [" to ".join(f"`{name}`" for name in ends) for ends in ranges]


def runs(everything: Results) -> Rows:
    """Where each figure comes from."""
    rows = [["Commit", "Date", "Hardware", "Software", "Figures"]]
    for figures in everything.values():
        shown = [figure for figure in figures if not figure.rival.startswith(EARLIER) and figure.group not in ELSEWHERE]
        origins = {figure.key: (figure.run.commit, figure.run.hardware, figure.run.software) for figure in shown}
        for origin in dict.fromkeys(origins.values()):
            own = [figure for figure in shown if origins[figure.key] == origin]
            others = {key for key, other in origins.items() if other != origin}
            by_rivals: dict[str, list[str]] = {}
            for group in dict.fromkeys(figure.group for figure in own):
                members = [figure for figure in own if figure.group == group]
                kinds = {figure.key[1:] for figure in members}
                is_whole = not any(key[0].startswith(f"{group}/") and key[1:] in kinds for key in others)
                names = [f"`{group}/*`"] if is_whole else in_ranges(figure.workload for figure in members)
                rivals = ", ".join(dict.fromkeys(RIVALS.get(figure.rival, figure.rival) for figure in members))
                by_rivals.setdefault(f" beside {rivals}" if others else "", []).extend(names)
            what = "; ".join(", ".join(names) + rivals for rivals, names in by_rivals.items())
            rows.append([origin[0], max(figure.run.date for figure in own), *origin[1:], what])
    return rows


def latest_seed(figures: list[Figure]) -> str:
    """Earlier ones may have been tuned on since. With no seed, it names no group."""
    return next((figure.group for figure in reversed(figures) if SEED.fullmatch(figure.group)), "seed")


def headline(everything: Results) -> Rows:
    columns = [(device, rival) for device in DEVICES for rival in ("eager", BEST)]
    rows = [["Speed-up", *(f"{DEVICES[device]}, over {RIVALS[rival]}" for device, rival in columns)]]
    fresh = {device: latest_seed(figures) for device, figures in everything.items()}
    ratios = ([f.ratio or 0 for f in in_group(everything[d], "milliseconds", r, fresh[d])] for d, r in columns)
    untuned_means = (mean_ratio(everything[d], "milliseconds", r, fresh[d]) for d, r in columns)
    rows.append(["**Programs that nobody tuned for**", *untuned_means])
    rows.append(["The worst of those", *(times(min(found)) if found else "" for found in ratios)])
    for group, title in HEADLINES.items():
        rows.append([title, *(mean_ratio(everything[d], "milliseconds", rival, group) for d, rival in columns)])
    cold = (mean_ratio(everything[d], "compile_seconds", "torch default", "train") * (r == BEST) for d, r in columns)
    rows.append(["Compiling a training step, with empty caches", *cold])
    shown = (
        [f for g in (fresh[d], *HEADLINES) for f in in_group(everything[d], "milliseconds", r, g)] for d, r in columns
    )
    return [*rows, ["Measured on", *("; ".join(dict.fromkeys(f.run.hardware for f in found)) for found in shown)]]


TABLES: dict[str, Callable[[Results], Rows]] = {
    "headline": headline,
    "untuned": untuned,
    "GPU means": partial(means, "cuda"),
    "GPU steps": partial(steps, "cuda"),
    "CPU means": partial(means, "cpu"),
    "CPU steps": partial(steps, "cpu"),
    "compiling": compiling,
    "memory": memory,
    "explorer": partial(singles, ["explorer"]),
    "other": partial(singles, ["lengths", "generation", "overheads"]),
    "ways in": ways_in,
    "runs": runs,
    "capture": partial(labelled, "capture", ["", "Compiler Lab", "`torch.compile`"]),
    "viewer": partial(labelled, "viewer", ["", "BERT-base training step", "Repeated to 20,000 prims"]),
}


def markdown(rows: Rows) -> str:
    """A column with no figure in it is left out."""

    def escaped(cell: str) -> str:
        return " ".join(cell.split()).replace("|", r"\|").replace("<", r"\<")

    kept = [index for index in range(len(rows[0])) if len(rows) == 1 or any(row[index] for row in rows[1:])]
    lines = [f"| {' | '.join(escaped(row[index]) for index in kept)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(kept) + "|", *lines[1:]])


def filled(page: str, everything: Results) -> str:
    return TABLE.sub(lambda found: f"{found[1]}\n{markdown(TABLES[found[2]](everything))}\n\n{found[3]}", page)


def read_all() -> Results:
    return {device: results.read(results.path_for(device)) for device in DEVICES}


def refresh() -> None:
    everything = read_all()
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), everything), encoding="utf-8")


def refresh_after(written: Path) -> None:
    if written.resolve() in map(results.path_for, DEVICES):
        refresh()


def publish(figures: list[Figure], path: Path) -> None:
    """Saves and prints the figures of a benchmark of its own."""
    results.save(path, figures)
    for f in figures:
        print(f"{f.workload:28} {f.measure:20} ours {number(f.ours):>8}  {f.rival} {number(f.theirs)}", flush=True)
    refresh_after(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="results to merge in, the oldest first")
    try:
        added = [figure for path in parser.parse_args().files for figure in results.read(path)]
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    for device in DEVICES:
        results.save(results.path_for(device), [figure for figure in added if figure.run.device == device])
    refresh()


if __name__ == "__main__":
    main()
