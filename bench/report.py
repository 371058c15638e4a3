"""Writes the tables of docs/performance.md and the README's chart from a benchmark run, and prints its summary.

    python bench/report.py [RESULTS.json]

The default is the run in bench/results. The peers, their cards and times, and the floors come from bench/baselines.csv.
The last tables come from bench/results/studies.
"""

import math
import statistics
import sys
from pathlib import Path

from runs import BENCH, TITLES, TRAINING, Report, Row, read_report
from studies import studies

DOCS = BENCH.parent / "docs"
MARKER = "<!-- bench/report.py writes what follows. -->\n"
SECTIONS = [*dict.fromkeys(TITLES.values()), TRAINING]
COLOURS = {"bf16": "#0969da", "fp16": "#0969da", "tf32": "#bf8700", "fp32": "#cf222e"}


def summary(report: Report) -> list[str]:
    """The lines of a table of wins and losses, and the names of the rows that lose or were not run."""
    groups = {"All": report.compared}
    for row, ratio in report.compared:
        work = "Training" if row.title == TRAINING else "Inference"
        groups.setdefault(f"{work}, peer timed on an {row.workload['peer_card']}", []).append((row, ratio))
    lines = [
        f"| tileweld on an {report.card} | Rows | Win | Lose | Geometric mean | Worst |",
        "|---|--:|--:|--:|--:|---|",
    ]
    for name, group in groups.items():
        wins = sum(ratio > 1 for _, ratio in group)
        mean = statistics.geometric_mean(ratio for _, ratio in group)
        worst, least = min(group, key=lambda each: each[1])
        lines.append(
            f"| {name} | {len(group)} | {wins} | {len(group) - wins} | {mean:.2f} | {least:.2f} (`{worst.key}`) |"
        )
    losing = [f"`{row.key}` ({ratio:.2f}, {row.workload['peer']})" for row, ratio in report.compared if ratio <= 1]
    absent = [f"`{row.key}`" for row in report.rows if not row.run]
    for heading, names in (("Slower than the peer", losing), ("Not run, and not counted", absent)):
        if names:
            lines += ["", f"{heading}: {', '.join(names)}."]
    return lines


def table_line(row: Row) -> str:
    ours = ["not run", "", ""]
    if run := row.run:
        ours = [f"{run['real_time']:.1f}", f"{run['rel_error']:.1e}", f"{run['workspace_bytes'] / 2**20:.0f}"]
    peer = [row.workload.get(column, "") for column in ("peer", "peer_card", "peer_us")]
    ratio = row.speed_up
    verdict = "" if not ratio else f"{ratio:.2f}" if ratio > 1 else f"**{ratio:.2f}, loses**"
    cells = [f"`{row.key}`", row.workload["shape"], *ours, *peer, verdict, row.workload.get("floor_us", "")]
    return f"| {' | '.join(cells)} |"


def tables(report: Report) -> str:
    lines = [
        "",
        f"tileweld was timed on an {report.gpu} with CUDA {report.cuda}, and each peer on the card that its row names.",
        "Times are microseconds; workspaces are MiB. A speed-up is the peer's time over tileweld's.",
        "",
        *summary(report),
    ]
    for title in SECTIONS:
        lines += [
            "",
            f"### {title}",
            "",
            f"| Row | Shape | Time, {report.card} | Error | Workspace "
            "| Peer | Peer's card | Peer's time | Speed-up | Floor, H100 |",
            "|---|---|--:|--:|--:|---|---|--:|--:|--:|",
            *(table_line(row) for row in report.rows if row.title == title),
        ]
    return "\n".join(lines) + "\n"


def dot(x: float, y: float, colour: str, filled: bool, tip: str = "") -> str:
    style = f'stroke="{colour}" stroke-width="1.5" fill="{colour}" fill-opacity="{0.7 if filled else 0}"'
    return f'<circle cx="{x:.1f}" cy="{y}" r="5" {style}>{tip and f"<title>{tip}</title>"}</circle>'


def chart(report: Report) -> str:
    """One line for each operator, and one dot for each row that has a peer, on a logarithmic axis."""
    left, right, top, pitch = 150, 740, 88, 30
    low = min(0, math.floor(math.log2(min(ratio for _, ratio in report.compared))))
    high = max(1, math.ceil(math.log2(max(ratio for _, ratio in report.compared))))
    bottom = top + pitch * len(SECTIONS)

    def x_of(ratio: float) -> float:
        return round(left + (right - left) * (math.log2(ratio) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 770 {bottom + 30}"',
        ' font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="24" font-size="15" font-weight="bold">tileweld on an {report.card}: speed-up over the fastest'
        " peer, row by row</text>",
    ]
    for place, (label, precision) in enumerate((("16-bit", "bf16"), ("tf32", "tf32"), ("fp32", "fp32"))):
        x = right - 190 + 70 * place
        parts.append(f'{dot(x, 44, COLOURS[precision], True)}<text x="{x + 9}" y="48">{label}</text>')
    for place, card in enumerate(sorted({row.workload["peer_card"] for row, _ in report.compared})):
        x = 16 + 180 * place
        parts.append(
            f'{dot(x, 44, "#57606a", card == report.card)}<text x="{x + 9}" y="48">peer timed on an {card}</text>'
        )
    if losses := sum(ratio <= 1 for _, ratio in report.compared):
        parts.append(f'<path d="M{left} {top - 12}H{x_of(1)}V{bottom}H{left}Z" fill="#ffebe9"/>')
        parts.append(f'<text x="{x_of(1)}" y="{top - 17}" text-anchor="end">slower: {losses}</text>')
    for tick in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x_of(tick)} {top - 12}V{bottom}" stroke="{"#24292f" if tick == 1 else "#d0d7de"}"/>')
        parts.append(f'<text x="{x_of(tick)}" y="{bottom + 18}" text-anchor="middle">{tick:g}&#215;</text>')
    heights = {title: top + pitch * place + 8 for place, title in enumerate(SECTIONS)}
    parts += [f'<text x="10" y="{y + 4}">{title}</text>' for title, y in heights.items()]
    for row, ratio in report.compared:
        colour, card = COLOURS[row.workload["precision"]], row.workload["peer_card"]
        tip = f"{row.key}: {ratio:.2f}, against {row.workload['peer']} on an {card}"
        parts.append(dot(x_of(ratio), heights[row.title], colour, card == report.card, tip))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    results = [Path(each) for each in sys.argv[1:]] or list((BENCH / "results").glob("*.json"))
    if len(results) != 1 or not results[0].is_file():
        sys.exit(f"expected one file of results; got {', '.join(map(str, results))}")
    report = read_report(results[0])
    if report.unchecked:
        sys.exit(f"{results[0]}: the run of {report.unchecked[0]} failed, or was not checked")
    if not report.compared:
        sys.exit(f"{results[0]} has no row that has a peer")
    page = DOCS / "performance.md"
    page.write_text(
        page.read_text().partition(MARKER)[0] + MARKER + tables(report) + studies(BENCH / "results/studies")
    )
    (DOCS / "images/speedups.svg").write_text(chart(report))
    print("\n".join(summary(report)))


if __name__ == "__main__":
    main()
