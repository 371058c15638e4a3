"""Writes the tables of docs/performance.md and the README's chart from a benchmark run.

    python bench/report.py [RESULTS.json]

The peers' times, the floors and the targets come from bench/baselines.csv.
"""

import csv
import json
import math
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

BENCH = Path(__file__).resolve().parent
DOCS = BENCH.parent / "docs"
MARKER = "<!-- bench/report.py writes what follows. -->\n"
TITLES = {
    "fft_conv": "FFT convolution",
    "hyena": "Hyena",
    "triangle": "Triangle update",
    "dilated_conv": "Dilated convolution",
    "ode": "ODE sampler",
    "gru": "GRU",
}
COLOURS = {"bf16": "#0969da", "fp16": "#0969da", "tf32": "#bf8700", "fp32": "#cf222e"}
NOISE = 1.03  # a time this close to its target meets it


@dataclass
class Row:
    title: str
    key: str
    shape: str
    microseconds: float
    error: float
    workspace_bytes: float
    baseline: dict[str, str] | None

    @property
    def speed_up(self) -> float | None:
        return float(self.baseline["peer_us"]) / self.microseconds if self.baseline else None


def read_csv(path: Path) -> dict[str, dict[str, str]]:
    with path.open() as file:
        return {f"{row['name']}/{row['precision']}": row for row in csv.DictReader(file)}


def read_rows(results: Path) -> tuple[list[Row], str]:
    """Every workload, and a sentence on the hardware."""
    report = json.loads(results.read_text())
    runs = {"/".join(run["name"].split("/")[:2]): run for run in report["benchmarks"] if "rel_error" in run}
    baselines, rows = read_csv(BENCH / "baselines.csv"), []
    for operator, title in TITLES.items():
        for key, workload in read_csv(BENCH / "workloads" / f"{operator}.csv").items():
            if key not in runs:
                sys.exit(f"{results} has no checked run of {key}")
            figures = (runs[key][name] for name in ("real_time", "rel_error", "workspace_bytes"))
            microseconds, error, workspace = figures
            rows.append(Row(title, key, workload["shape"], microseconds, error, workspace, baselines.get(key)))
    major, rest = divmod(int(report["context"]["cuda_runtime"]), 1000)
    return rows, f"Measured on an {report['context']['gpu']} with CUDA {major}.{rest // 10}."


def table_line(row: Row) -> str:
    cells = [
        f"`{row.key}`",
        row.shape,
        f"{row.microseconds:.1f}",
        f"{row.error:.1e}",
        f"{row.workspace_bytes / 2**20:.0f}",
    ]
    if known := row.baseline:
        missed = " (missed)" if row.microseconds > NOISE * float(known["target_us"]) else ""
        cells += [
            f"{known['peer_us']} ({known['peer']})",
            f"{row.speed_up:.2f}",
            known["floor_us"],
            known["target_us"] + missed,
        ]
    else:
        cells += [""] * 4
    return f"| {' | '.join(cells)} |"


def tables(rows: list[Row], hardware: str) -> str:
    lines = ["", hardware + " Times are microseconds; workspaces are MiB."]
    for title, group in groupby(rows, lambda row: row.title):
        lines += [
            "",
            f"### {title}",
            "",
            "| Row | Shape | Time | Error | Workspace | Peer | Speed-up | Floor | Target |",
        ]
        lines += ["|---|---|--:|--:|--:|---|--:|--:|--:|", *map(table_line, group)]
    return "\n".join(lines) + "\n"


def chart(rows: list[Row]) -> str:
    """One line for each operator, and one dot for each row that has a peer, on a logarithmic axis."""
    left, right, top, pitch = 150, 740, 56, 30
    points = [(row, math.log2(row.speed_up)) for row in rows if row.speed_up]
    low = min(0, math.floor(min(power for _, power in points)))
    high = max(1, math.ceil(max(power for _, power in points)))
    bottom = top + pitch * len(TITLES)

    def x_of(power: float) -> str:
        return f"{left + (right - left) * (power - low) / (high - low):.1f}"

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 770 {bottom + 30}"',
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="24" font-size="15" font-weight="bold">Speed-up over the fastest peer, row by row</text>',
    ]
    for place, (label, precision) in enumerate((("16-bit", "bf16"), ("tf32", "tf32"), ("fp32", "fp32"))):
        x = right - 190 + 70 * place
        parts.append(
            f'<circle cx="{x}" cy="20" r="5" fill="{COLOURS[precision]}"/><text x="{x + 9}" y="24">{label}</text>'
        )
    for tick in range(low, high + 1):
        ink = "#24292f" if tick == 0 else "#d0d7de"
        parts.append(f'<path d="M{x_of(tick)} {top - 12}V{bottom}" stroke="{ink}"/>')
        parts.append(f'<text x="{x_of(tick)}" y="{bottom + 18}" text-anchor="middle">{2.0**tick:g}&#215;</text>')
    for place, title in enumerate(TITLES.values()):
        y = top + pitch * place + 8
        parts.append(f'<text x="10" y="{y + 4}">{title}</text>')
        for row, power in points:
            if row.title == title:
                colour = COLOURS[row.key.split("/")[1]]
                dot = f'<circle cx="{x_of(power)}" cy="{y}" r="6" fill="{colour}" fill-opacity="0.7">'
                parts.append(f"{dot}<title>{row.key}: {row.speed_up:.2f}</title></circle>")
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    results = Path(sys.argv[1]) if len(sys.argv) > 1 else BENCH / "results/h100.json"
    if not results.is_file():
        sys.exit(f"{results} is not a file")
    rows, hardware = read_rows(results)
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + tables(rows, hardware))
    (DOCS / "images/speedups.svg").write_text(chart(rows))


if __name__ == "__main__":
    main()
