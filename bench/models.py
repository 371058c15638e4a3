"""Times two whole models beside their peers, and writes the times as CSV.

    python bench/models.py --bench build/bin/tileweld_bench SBI_FMPE.safetensors > models.csv

Piper's decoder has random weights. Adaptive steps depend on the weights, so the posterior is a trained one.
"""

import argparse
import csv
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
import torchdiffeq  # type: ignore[import-untyped]
from peers import fastest_peer, median_microseconds, time_tileweld
from runs import BENCH, read_csv
from safetensors.torch import load_file
from torch import Tensor

from tileweld import functional as tw

SAMPLES = 10_000
STEPS = 50
LIMITS = tw.Adaptive(rtol=1e-5, atol=1e-6)  # sbi's own
Timing = tuple[str, str, float]


def vocoder(bench: Path) -> Iterator[Timing]:
    workloads = BENCH / "workloads/models.csv"
    ours = time_tileweld(bench, workloads, "^vocoder/")
    for key in ("vocoder/fp16", "vocoder/tf32"):
        peer_time, peer = fastest_peer(read_csv(workloads)[key], "default")
        yield key, "tileweld", ours[key]
        yield key, peer, peer_time


class Posterior:
    """sbi's default flow-matching network, for its file's observation."""

    def __init__(self, path: Path) -> None:
        self.file = load_file(path, device="cuda")
        self.mean, self.deviation = self.file["mean_0"], self.file["std_0"]
        self.observed = (self.file["observed"] - self.file["_embedding_net.0._mean"]) / self.file[
            "_embedding_net.0._std"
        ]
        self.depth = sum(name.startswith("net.layers.") for name in self.file) // 2

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self.file[f"net.{name}.weight"], self.file[f"net.{name}.bias"]

    def velocity(self, t: Tensor, x: Tensor) -> Tensor:
        angles = t * self.file["net.time_emb.div_term"]
        time_bias = F.linear(torch.stack([angles.sin(), angles.cos()], 1).flatten(), *self.pair("time_linear_layer"))
        u = (x - (1 - t) * self.mean) / (((1 - t) * self.deviation) ** 2 + t**2 + 1e-6).sqrt()
        observed = F.linear(self.observed, *self.pair("condition_layer")).expand(len(x), -1)
        h = torch.cat([F.linear(u, *self.pair("input_layer")), observed], 1)
        h = F.gelu(F.linear(F.gelu(h), *self.pair("input_merge_layer")))
        for i in range(self.depth):
            h = F.gelu(F.linear(h, *self.pair(f"layers.{i}"))) + time_bias + h
            h = F.layer_norm(h, h.shape[1:], *self.pair(f"layers_norm.{i}"))
        return F.linear(h, *self.pair("output_layer")) * (1 + self.deviation**2).sqrt() - self.mean

    def rk4_step(self, t: Tensor, x: Tensor) -> Tensor:
        h = -1 / STEPS
        k1 = self.velocity(t, x)
        k2 = self.velocity(t + h / 2, x + h / 2 * k1)
        k3 = self.velocity(t + h / 2, x + h / 2 * k2)
        return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + self.velocity(t + h, x + h * k3))

    def fused(self, noise: Tensor, steps: int, method: str | tw.Adaptive) -> Callable[[], Tensor]:
        weights, biases = zip(self.pair("input_layer"), self.pair("condition_layer"), strict=True)
        scale, square, (weight, bias) = (1 + self.deviation**2).sqrt(), self.deviation**2, self.pair("output_layer")
        time_bias = self.pair("time_linear_layer")
        layers: list[tuple[Tensor, Tensor] | tw.FlowLayer] = [
            (torch.block_diag(*weights), torch.cat(biases)),
            self.pair("input_merge_layer"),
            *(
                tw.FlowLayer(self.pair(f"layers.{i}"), time_bias, True, self.pair(f"layers_norm.{i}"))
                for i in range(self.depth)
            ),
            (weight * scale[:, None], bias * scale - self.mean),
        ]
        variance = torch.stack([square + 1e-6, -2 * square, square + 1])
        inputs = tw.FlowInputs(self.file["net.time_emb.div_term"], torch.stack([self.mean, -self.mean]), variance)

        def run() -> Tensor:
            samples: Tensor = tw.ode(
                noise,
                layers,
                steps,
                t0=1,
                t1=0,
                method=method,
                activation="gelu",
                columns=("state", "conditioning"),
                inputs=inputs,
                conditioning=self.observed,
            )[0]
            return samples

        return run


def wall_microseconds(call: Callable[[], object]) -> float:
    """For a solver that waits for the card at every step, and so fits no graph."""
    times = []
    for _ in range(5):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def posterior(path: Path) -> Iterator[Timing]:
    torch.backends.cuda.matmul.allow_tf32 = False
    model, noise = Posterior(path), torch.randn(SAMPLES, 2, device="cuda")
    times, step = torch.linspace(1, 0, STEPS + 1, device="cuda"), torch.compile(model.rk4_step, dynamic=False)
    starts = [t.clone() for t in times[:-1]]

    def rk4() -> Tensor:
        x = noise
        for t in starts:
            x = step(t, x)
        return x

    def dopri5() -> Tensor:
        states: Tensor = torchdiffeq.odeint(model.velocity, noise, times[::STEPS], rtol=LIMITS.rtol, atol=LIMITS.atol)
        return states[-1]

    ways = {
        "tileweld, adaptive": model.fused(noise, 1, LIMITS),
        "tileweld, RK4": model.fused(noise, STEPS, "rk4"),
        "torchdiffeq's dopri5": dopri5,
        "RK4, compiled": rk4,
    }
    want = dopri5()
    for name, call in ways.items():
        if not (call() - want).norm() < 1e-3 * want.norm():
            sys.exit(f"{name} draws other samples than torchdiffeq")
        yield "posterior/fp32", name, (wall_microseconds if call is dopri5 else median_microseconds)(call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("posterior", type=Path)
    parser.add_argument("--bench", type=Path, default=BENCH.parent / "build/bin/tileweld_bench")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["row", "by", "us", "gpu"])
    for timings in (posterior(args.posterior), vocoder(args.bench)):
        table.writerows((row, by, f"{us:.1f}", torch.cuda.get_device_name()) for row, by, us in timings)


if __name__ == "__main__":
    main()
