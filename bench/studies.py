"""The tables of docs/performance.md that come from the runs in bench/results/studies."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from runs import Report, read_report

LARGE_JUMP = 1.5
LONG_ROW_US = 200


def records(path: Path) -> list[dict[str, str]]:
    with path.open() as file:
        return list(csv.DictReader(file))


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def left_out(report: Report) -> Iterator[str]:
    if report.unchecked:
        yield f"\nWithout a checked time on an {report.card}: {', '.join(f'`{key}`' for key in report.unchecked)}."


def rows_of(name: str, folder: Path) -> Iterator[str]:
    report = read_report(folder / f"{name}.json")
    yield f"The rows of `bench/workloads/{name}.csv`, on an {report.card}. Held memory is in MiB too.\n"
    yield "| Row | Shape | Time | Error | Workspace | Held |\n|---|---|--:|--:|--:|--:|"
    for row in report.rows:
        if run := row.run:
            memory = (f"{run[name] / 2**20:.0f}" if run.get(name) else "" for name in ("workspace_bytes", "held_bytes"))
            yield line(
                f"`{row.key}`", row.workload["shape"], f"{run['real_time']:.1f}", f"{run['rel_error']:.1e}", *memory
            )
    yield from left_out(report)


def whole_models(folder: Path) -> Iterator[str]:
    timings = records(folder / "models.csv")
    yield f"From `bench/models.py`, on an {timings[0]['gpu']}: Piper's decoder on 800 frames, and 10,000 samples of a"
    yield "posterior that sbi trained. RK4 takes 50 steps. All but torchdiffeq are replayed from a graph.\n"
    yield "| Row | By | Time | Over the first of its row |\n|---|---|--:|--:|"
    first: dict[str, float] = {}
    for each in timings:
        time = float(each["us"])
        yield line(f"`{each['row']}`", each["by"], f"{time:.0f}", f"{time / first.setdefault(each['row'], time):.2f}")
    yield ""
    yield from rows_of("models", folder)


def means_of(name: str, setting: str, folder: Path) -> Iterator[str]:
    report = read_report(folder / f"{name}.json")
    yield f"Speed-ups over the same peers {setting}, on an {report.card}.\n"
    yield "| Operator | Rows | Geometric mean | Worst |\n|---|--:|--:|---|"
    groups = defaultdict(list)
    for row, ratio in report.compared:
        groups[row.title].append((ratio, row.key))
    for title, group in groups.items():
        mean = statistics.geometric_mean(ratio for ratio, _ in group)
        least, worst = min(group)
        yield line(title, len(group), f"{mean:.2f}", f"{least:.2f} (`{worst}`)")
    yield from left_out(report)


def jumps(folder: Path) -> Iterator[str]:
    steps = records(folder / "sweep.csv")
    large = [step for step in steps if float(step["jump"]) > LARGE_JUMP]
    yield (
        f"`bench/sweep.py` takes {len(steps)} steps across the kernels' limits. At {len(large)}, the time for each "
        f"unit of work grows by more than {LARGE_JUMP} times. The largest for each operator and size:\n"
    )
    yield "| Operator | Precision | Size | Step | Jump |\n|---|---|---|---|--:|"
    largest = {(step["operator"], step["size"]): step for step in sorted(large, key=lambda step: float(step["jump"]))}
    for (operator, size), step in sorted(largest.items()):
        yield line(f"`{operator}`", step["precision"], size, f"{step['from']} to {step['to']}", step["jump"])


def survey(folder: Path) -> Iterator[str]:
    rows = sorted(records(folder / "survey.csv"), key=lambda row: float(row["speed_up"]))
    yield "`bench/workloads/survey.csv` has shapes that favour PyTorch and cuDNN: very wide, very short or very small."
    yield f"The peers are replayed from a graph, not compiled, on the same {rows[0]['gpu']}.\n"
    yield "| Operator | Rows | Geometric mean | At least 1.5 times as fast | Slower |\n|---|--:|--:|--:|--:|"
    for operator in sorted({row["operator"] for row in rows}):
        ratios = [float(row["speed_up"]) for row in rows if row["operator"] == operator]
        counts = sum(ratio >= 1.5 for ratio in ratios), sum(ratio < 1 for ratio in ratios)
        yield line(f"`{operator}`", len(ratios), f"{statistics.geometric_mean(ratios):.2f}", *counts)
    yield "\n| Slower row | Shape | Speed-up |\n|---|---|--:|"
    yield from (line(f"`{row['row']}`", row["shape"], row["speed_up"]) for row in rows if float(row["speed_up"]) < 1)


def through_pytorch(folder: Path) -> Iterator[str]:
    rows = records(folder / "modules.csv")
    yield f"The modules' time over that from C++, on rows of {LONG_ROW_US} us and more. Inference is frozen."
    yield "Hyena's module has the causal form and a skip, so its training rows go through `functional.hyena`.\n"
    yield "| Work | Rows | Within 10% | Geometric mean | Worst |\n|---|--:|--:|--:|---|"
    for work, trains in (("Inference", False), ("A training step", True)):
        ratios = [
            (float(row["ratio"]), row["row"])
            for row in rows
            if row["row"].startswith("train_") == trains and float(row["cpp_us"]) >= LONG_ROW_US
        ]
        most, worst = max(ratios)
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        yield line(
            work, len(ratios), sum(ratio <= 1.1 for ratio, _ in ratios), f"{mean:.2f}", f"{most:.2f} (`{worst}`)"
        )
    host = sorted(float(row["host_us"]) for row in rows if row["host_us"])
    yield (
        f"\nAn eager call costs the host {host[0]:.0f} to {host[-1]:.0f} us more than one of `torch.add`, and "
        f"{statistics.median(host):.0f} in the median. That includes the launches of its kernels."
    )


def studies(folder: Path) -> str:
    """One section for each study whose file is in `folder`."""
    sections: list[tuple[str, str, Callable[[Path], Iterator[str]]]] = [
        ("Whole models and their parts", "models.csv", whole_models),
        ("Layouts and widths", "layouts.json", partial(rows_of, "layouts")),
        ("The portable kernels", "portable.json", partial(means_of, "portable", "under `force_portable`")),
        ("Clusters without wgmma", "sm90.json", partial(means_of, "sm90", "in a build for plain `90`")),
        ("Jumps between kernels", "sweep.csv", jumps),
        ("Awkward shapes", "survey.csv", survey),
        ("Through PyTorch", "modules.csv", through_pytorch),
    ]
    return "".join(
        "\n".join(["", f"### {title}", "", *write(folder), ""])
        for title, name, write in sections
        if (folder / name).exists()
    )
