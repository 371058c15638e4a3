"""A run of the benchmark, joined with its workloads and with the peers of bench/baselines.csv."""

import csv
import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parent
TITLES = {
    "fft_conv": "FFT convolution",
    "hyena": "Hyena",
    "triangle": "Triangle update",
    "dilated_conv": "Dilated convolution",
    "splice_tower": "Dilated convolution",
    "vocoder": "Dilated convolution",
    "ode": "ODE sampler",
    "gru": "GRU",
}
TRAINING = "Training steps"


@dataclass
class Row:
    key: str
    workload: dict[str, str]  # with a peer's columns, if it has one
    run: dict[str, float] | None

    @property
    def title(self) -> str:
        return TRAINING if self.key.startswith("train_") else TITLES[self.workload["operator"]]

    @property
    def speed_up(self) -> float | None:
        return float(self.workload["peer_us"]) / self.run["real_time"] if self.run and "peer" in self.workload else None


@dataclass
class Report:
    rows: list[Row]
    gpu: str
    cuda: str
    unchecked: list[str]  # the rows that failed or were not checked, which count as not run

    @property
    def card(self) -> str:
        """As bench/baselines.csv names it."""
        return found[0] if (found := re.search(r"\bH[12]00\b", self.gpu)) else self.gpu

    @property
    def compared(self) -> list[tuple[Row, float]]:
        """The rows that were run and have a peer, with their speed-ups."""
        return [(row, row.speed_up) for row in self.rows if row.speed_up]


def read_csv(path: Path) -> dict[str, dict[str, str]]:
    with path.open(encoding="utf-8-sig") as file:
        return {f"{row['name']}/{row['precision']}": row for row in csv.DictReader(file)}


def sizes_of(workload: dict[str, str]) -> dict[str, int]:
    return {name: int(size) for name, size in (item.split("=") for item in workload["shape"].split())}


def runs_by_key(written: dict[str, Any]) -> dict[str, dict[str, float]]:
    """From what tileweld_bench wrote."""
    return {"/".join(run["name"].split("/")[:2]): run for run in written["benchmarks"]}


def read_report(results: Path) -> Report:
    """Every row that has a peer, run or not, and the benchmark's other rows that were run."""
    written = json.loads(results.read_text())
    runs = runs_by_key(written)
    unchecked = [key for key, run in runs.items() if "rel_error" not in run or run.get("error_occurred")]
    runs = {key: run for key, run in runs.items() if key not in unchecked}
    workloads = read_csv(BENCH / "baselines.csv")
    for path in sorted((BENCH / "workloads").glob("*.csv")):
        for key, workload in read_csv(path).items():
            if key in runs and workloads.setdefault(key, workload)["shape"] != workload["shape"]:
                sys.exit(f"{path}: {key} has another shape than its peer in baselines.csv")
    major, rest = divmod(int(written["context"]["cuda_runtime"]), 1000)
    rows = [Row(key, workload, runs.get(key)) for key, workload in workloads.items()]
    return Report(rows, written["context"]["gpu"], f"{major}.{rest // 10}", unchecked)
