"""Times the benchmark's rows through the PyTorch modules, beside a run of tileweld_bench on the same card.

    python bench/modules.py RESULTS.json [--filter REGEX]

It prints CSV. The method is that of peers.py: inference is frozen, and a training step computes every gradient.
`host_us` is what an eager call of a small input costs the host, less a call of torch.add.
"""

import argparse
import json
import re
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
from peers import DTYPES, median_microseconds
from runs import BENCH, read_csv, runs_by_key, sizes_of
from torch import Tensor, nn

import tileweld

Made = tuple[nn.Module, Callable[..., Any], list[Tensor]]
"""The module, its call, and the inputs."""

SMALL = {"B": 2, "L": 256, "N": 64, "T": 2, "steps": 2}


def fft_conv(dtype: torch.dtype, fast: bool, B: int, D: int, L: int, K: int = 0, G: int = 0) -> Made:
    k = torch.randn(D, K or L) / (K or L) ** 0.5
    module = tileweld.nn.FFTConv(2 * L, k=k, precision="tf32" if fast else None)
    return module, lambda u, a, b: module(u, None, a, b), [torch.randn(B, D, L, dtype=dtype) for _ in range(3)]


def hyena(dtype: torch.dtype, fast: bool, B: int, D: int, L: int) -> Made:
    module = tileweld.nn.Hyena(D, L, options={"precision": "tf32" if fast else None}).to(dtype)
    return module, module, [torch.randn(B, L, D, dtype=dtype)]


def train_hyena(dtype: torch.dtype, fast: bool, B: int, D: int, L: int) -> Made:
    """The row's own work, through the function: the module has the other form, and a network that makes its taps."""
    layers = [nn.Linear(D, 3 * D), nn.Linear(D, D), nn.Linear(3, D), nn.Linear(3, D)]
    module = nn.ModuleList(layers).to(dtype)
    taps = module.taps = nn.Parameter(torch.randn(D, L) / L**0.5)
    in_proj, out_proj, *gates = ((each.weight, each.bias) for each in layers)

    def run(x: Tensor) -> Tensor:
        return tileweld.functional.hyena(
            x, in_proj=in_proj, gate_filters=gates, long_filters=[(taps, None)], out_proj=out_proj
        )

    return module, run, [torch.randn(B, L, D, dtype=dtype)]


def triangle(dtype: torch.dtype, fast: bool, B: int, N: int, C: int, H: int, incoming: int = 0) -> Made:
    module = tileweld.nn.TriangleMultiplication(C, H, not incoming).to(dtype)
    for each in module.parameters():
        nn.init.normal_(each, std=C**-0.5 if each.dim() > 1 else 1)
    return module, module, [torch.randn(B, N, N, C, dtype=dtype), torch.randn(B, N, N) > -1]


def sequence(dtype: torch.dtype, B: int, C: int, L: int, channels_first: int) -> Tensor:
    return torch.randn(B, C, L, dtype=dtype) if channels_first else torch.randn(B, L, C, dtype=dtype).mT


def dilated_conv(
    dtype: torch.dtype, fast: bool, B: int, C: int, L: int, K: int, dilation: int, channels_first: int = 0
) -> Made:
    module = tileweld.nn.DilatedConv(C, C, K, dilation).to(dtype)
    return module, module, [sequence(dtype, B, C, L, channels_first)]


def splice_tower(dtype: torch.dtype, fast: bool, B: int, C: int, L: int) -> Made:
    def unit(taps: int, dilation: int) -> tileweld.nn.DilatedConvStack:
        pair = [tileweld.nn.DilatedConv(C, C, taps, dilation, residual=False) for _ in range(2)]
        return tileweld.nn.DilatedConvStack(*pair, residual=True)

    units = [unit(*sizes) for sizes in ((11, 1), (11, 4), (21, 10), (41, 25)) for _ in range(4)]
    module = tileweld.nn.DilatedConvStack(*units).to(dtype)
    return module, module, [sequence(dtype, B, C, L, 0)]


def ode(dtype: torch.dtype, fast: bool, B: int, dim: int, hidden: int, layers: int, steps: int) -> Made:
    inner = [part for inputs in [dim + 1] + [hidden] * (layers - 1) for part in (nn.Linear(inputs, hidden), nn.SiLU())]
    module = tileweld.nn.Flow(*inner, nn.Linear(hidden, dim)).to(dtype)
    grid = {"step_size": 1 / steps}
    return (
        module,
        lambda x: tileweld.odeint(module, x, [0, 1], method="centred_euler", options=grid),
        [torch.randn(B, dim)],
    )


def gru(dtype: torch.dtype, fast: bool, T: int, B: int, I: int, H: int, layers: int, directions: int = 1) -> Made:  # noqa: E741
    module = tileweld.nn.GRU(I, H, layers, bidirectional=directions == 2, dtype=dtype)
    return module, module, [torch.randn(T, B, I, dtype=dtype), torch.randn(layers * directions, B, H, dtype=dtype)]


OPERATORS: dict[str, Callable[..., Made]] = {
    each.__name__: each for each in (fft_conv, hyena, triangle, dilated_conv, splice_tower, ode, gru)
}


def call_of(row: dict[str, str], sizes: dict[str, int]) -> Callable[[], object]:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = row["precision"] == "tf32"
    with torch.device("cuda"):
        make = train_hyena if row["name"].startswith("train_hyena") else OPERATORS[row["operator"]]
        module, run, inputs = make(DTYPES[row["precision"]], row["name"].endswith("_fast"), **sizes)
    if not row["name"].startswith("train_"):
        tileweld.freeze(module)
        return lambda: run(*inputs)
    leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()] + list(module.parameters())
    with torch.no_grad():
        results = run(*inputs)
    gradients = [torch.randn_like(each) for each in (results if isinstance(results, tuple) else [results])]
    return lambda: torch.autograd.grad(run(*inputs), leaves, gradients)


def burst_microseconds(call: Callable[[], object]) -> float:
    """Of one call, in a burst too short to fill the stream's queue."""
    burst = 20
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(burst):
        call()
    return (time.perf_counter() - start) / burst * 1e6


def extra_host_microseconds(call: Callable[[], object]) -> float:
    """Over torch.add. The two take turns, because the host's speed drifts."""
    ones = torch.ones(8, device="cuda")
    return median(burst_microseconds(call) - burst_microseconds(lambda: torch.add(ones, ones)) for _ in range(30))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--filter", default=".", help="a regular expression over name/precision")
    given = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    native = {key: run["real_time"] for key, run in runs_by_key(json.loads(given.results.read_text())).items()}
    print("row,cpp_us,module_us,ratio,host_us")
    for name in [*list(OPERATORS)[:4], "ode", "gru", "training"]:
        for key, row in read_csv(BENCH / "workloads" / f"{name}.csv").items():
            if key not in native or not re.search(given.filter, key):
                continue
            sizes = sizes_of(row)
            if "in_place" in sizes:
                continue
            timed = median_microseconds(call_of(row, sizes))
            small = {size: min(value, SMALL.get(size, value)) for size, value in sizes.items()}
            host = "" if name == "training" else f"{extra_host_microseconds(call_of(row, small)):.1f}"
            print(f"{key},{native[key]:.1f},{timed:.1f},{timed / native[key]:.3f},{host}", flush=True)


if __name__ == "__main__":
    main()
