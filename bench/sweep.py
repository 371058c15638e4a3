"""Walks each size across its kernels' limits, and prints as CSV how the time for each unit of work jumps there.

    python bench/sweep.py [--bench build/bin/tileweld_bench]

A limit is timed beside the next size that keeps its rows aligned, or where alignment is the limit, the next of all.
The largest jump comes first. One below 1 means that the smaller size is the slower.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Sizes = dict[str, int]


class Walk(NamedTuple):
    operator: str
    precisions: str
    size: str
    limits: list[int]
    step: int
    shape: Callable[[int], Sizes]


def powers(first: int, last: int) -> list[int]:
    return [2**k for k in range(first, last + 1)]


WORK: dict[str, Callable[[Sizes], float]] = {
    "fft_conv": lambda s: s["B"] * s["D"] * s["L"],
    "hyena": lambda s: s["B"] * s["D"] * s["L"],
    "triangle": lambda s: s["B"] * s["N"] ** 2 * (s["C"] + s["H"]),
    "dilated_conv": lambda s: s["B"] * s["L"] * s["C"] ** 2 * s["K"],
    "ode": lambda s: s["B"] * s["hidden"] * (2 * s["dim"] + (s["layers"] - 1) * s["hidden"]),
    "gru": lambda s: s["T"] * s["B"] * s["H"] * (s["H"] + s["I"]),
}


def rows(length: int) -> Sizes:
    return {"B": 4, "D": max(2**22 // length, 8), "L": length}


def pairs(n: int = 384, c: int = 128, h: int = 128) -> Sizes:
    return {"B": max(384**2 // n**2, 1), "N": n, "C": c, "H": h}


def conv(c: int = 64, length: int = 8192, dilation: int = 4, first: int = 0) -> Sizes:
    return {"B": 32, "C": c, "L": length, "K": 5, "dilation": dilation, "channels_first": first}


def flow(batch: int = 4096, dim: int = 32, hidden: int = 256) -> Sizes:
    return {"B": batch, "dim": dim, "hidden": hidden, "layers": 2, "steps": 10}


def gru(batch: int = 32, hidden: int = 256, steps: int = 100) -> Sizes:
    return {"T": steps, "B": batch, "I": 64, "H": hidden, "layers": 2}


OVERHANG_ENDS = [n + min(n // 32, 256) for n in powers(8, 14)]

WALKS = [
    Walk("fft_conv", "bf16 fp32", "L", powers(7, 18), 8, rows),
    Walk("fft_conv", "bf16", "L", powers(9, 17), 1, rows),
    Walk("fft_conv", "bf16 fp32", "L", OVERHANG_ENDS, 8, rows),
    Walk("fft_conv", "bf16", "L", OVERHANG_ENDS, 1, rows),
    Walk("fft_conv", "bf16 fp32", "K", [16, 128, 993], 1, lambda k: rows(8192) | {"K": k}),
    Walk("hyena", "bf16 tf32", "D", [256, 512, 768, 1024], 8, lambda d: {"B": 8, "D": d, "L": 2048}),
    Walk("hyena", "bf16", "D", [512], 1, lambda d: {"B": 8, "D": d, "L": 2048}),
    Walk("triangle", "bf16 tf32", "N", [64, 128, 256, 512], 1, lambda n: pairs(n) | {"B": 4}),
    Walk("triangle", "bf16 tf32", "C", [64, 128, 256, 384], 8, lambda c: pairs(c=c)),
    Walk("triangle", "bf16", "H", [64, 128, 256], 8, lambda h: pairs(h=h)),
    Walk("dilated_conv", "fp16 tf32", "C", [32, 64, 96, 128, 160, 256], 8, conv),
    Walk("dilated_conv", "fp16", "C", [64, 256], 1, conv),
    Walk("dilated_conv", "fp16", "L", [8192], 1, lambda n: conv(length=n, first=1)),
    Walk("dilated_conv", "fp16", "dilation", [8, 64, 128, 512], 1, lambda d: conv(dilation=d, first=1)),
    Walk("ode", "bf16 fp32", "hidden", [*powers(6, 11), 96, 640, 1280], 8, lambda h: flow(hidden=h)),
    Walk("ode", "bf16 fp32", "dim", [*powers(4, 8), 640], 1, lambda d: flow(dim=d)),
    Walk("ode", "bf16", "B", [8, 132 * 8, 132 * 16, 132 * 24, 132 * 32, 132 * 64], 1, flow),
    Walk("gru", "fp16", "H", [1056], 8, lambda h: gru(hidden=h) | {"layers": 1, "directions": 2}),
    Walk("gru", "fp16 fp32", "H", [16, 64, 128, 256, 320, 384, 512, 768, 1024], 8, lambda h: gru(hidden=h)),
    Walk("gru", "fp16", "B", [8, 32, 64, 128, 256, 1024], 1, gru),
    Walk("gru", "tf32", "B", [128, 2730], 1, lambda b: gru(b, steps=1)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bench", type=Path, default=Path(__file__).parent.parent / "build/bin/tileweld_bench")
    bench = parser.parse_args().bench.resolve()
    points = [
        (walk, precision, walk.shape(limit + step))
        for walk in WALKS
        for precision in walk.precisions.split()
        for limit in walk.limits
        for step in (0, walk.step)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        print("name,operator,precision,shape", file=file)
        for index, (walk, precision, sizes) in enumerate(points):
            print(f"{index},{walk.operator},{precision},{' '.join(f'{k}={v}' for k, v in sizes.items())}", file=file)
        file.flush()
        command = [str(bench), f"--workloads={file.name}", "--verify=false", "--benchmark_format=json"]
        runs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["benchmarks"]

    jumps = []
    for index in range(0, len(points), 2):
        (walk, precision, small), (_, _, large) = points[index : index + 2]
        before, after = (run["real_time"] for run in runs[index : index + 2])
        jump = after / before * WORK[walk.operator](small) / WORK[walk.operator](large)
        place = walk.operator, precision, walk.size, small[walk.size], large[walk.size]
        jumps.append(
            (
                round(jump, 2),
                *place,
                round(before, 1),
                round(after, 1),
                *(run["label"] for run in runs[index : index + 2]),
            )
        )
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["jump", "operator", "precision", "size", "from", "to", "from_us", "to_us", "from_kernel", "to_kernel"]
    )
    table.writerows(sorted(jumps, reverse=True))


if __name__ == "__main__":
    main()
