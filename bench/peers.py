"""Times PyTorch and cuDNN on the benchmark's rows, and tileweld beside them in the same run. It prints CSV.

    python bench/peers.py [--bench build/bin/tileweld_bench] [--filter REGEX] [--compile MODE] [WORKLOADS.csv ...]

Each figure is the median of CUDA graph replays with L2 flushed before each, as in tileweld_bench. Whatever depends on
the weights alone (a filter's spectrum, a folded BatchNorm) is prepared before the clock starts. A peer's time is that
of its fastest formulation.
"""

import argparse
import csv
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from peer_operators import OPERATORS, Call, Candidate
from runs import read_csv, runs_by_key, sizes_of

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
FLUSH_BYTES = 256 << 20


def median_microseconds(call: Call) -> float:
    for _ in range(2):  # cuDNN picks its algorithm, and torch.compile compiles
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    flush = torch.empty(FLUSH_BYTES, dtype=torch.int8, device="cuda")
    times: list[float] = []
    while len(times) < 5 or (len(times) < 31 and sum(times) < 1e5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000)
    return statistics.median(times)


def ways_to_run(candidate: Candidate, compile_mode: str | None) -> Iterator[tuple[str, Call]]:
    yield candidate.name, candidate.run
    if compile_mode and candidate.compiled:
        torch.compiler.reset()
        yield (
            f"{candidate.name}, compiled",
            candidate.compiled(lambda f: torch.compile(f, dynamic=False, mode=compile_mode)),
        )


def fastest_peer(row: dict[str, str], compile_mode: str | None) -> tuple[float, str]:
    """Raises TypeError for a shape with a key that the peers do not have."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = row["precision"] != "fp32"
    candidates = OPERATORS[row["operator"]](DTYPES[row["precision"]], **sizes_of(row))
    return min(
        (median_microseconds(call), name) for each in candidates for name, call in ways_to_run(each, compile_mode)
    )


def time_tileweld(bench: Path, workloads: Path, pattern: str) -> dict[str, float]:
    command = [
        str(bench.resolve()),
        f"--workloads={workloads}",
        f"--benchmark_filter={pattern}",
        "--benchmark_format=json",
        "--verify=false",
    ]
    written = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return {key: run["real_time"] for key, run in runs_by_key(written).items()}


def main() -> int:
    here = Path(__file__).resolve().parent
    default_workloads = [path for path in sorted((here / "workloads").glob("*.csv")) if path.stem in OPERATORS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=Path, default=default_workloads)
    parser.add_argument("--bench", type=Path, default=here.parent / "build/bin/tileweld_bench")
    parser.add_argument("--filter", default=".", help="a regular expression over name/precision")
    parser.add_argument(
        "--compile", metavar="MODE", help="also try torch.compile: default, or max-autotune-no-cudagraphs"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    for path in (args.bench, *args.workloads):
        if not path.is_file():
            parser.error(f"{path} is not a file")

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    failed = False
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["row", "operator", "shape", "us", "peer_us", "speed_up", "peer", "gpu"])
    for path in args.workloads:
        rows = read_csv(path)
        rows = {key: row for key, row in rows.items() if re.search(args.filter, key) and not key.startswith("train_")}
        if not rows:
            continue
        ours = time_tileweld(args.bench, path, f"^({'|'.join(rows)})/")
        for key, row in rows.items():
            try:
                time, name = fastest_peer(row, args.compile)
                figures = round(ours[key], 1), round(time, 1), round(time / ours[key], 2)
                table.writerow([key, row["operator"], row["shape"], *figures, name, torch.cuda.get_device_name()])
                sys.stdout.flush()
            except (RuntimeError, TypeError) as error:
                failed = True
                print(f"{key}: the peer failed: {str(error).splitlines()[0]}", file=sys.stderr)
            torch.cuda.empty_cache()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
