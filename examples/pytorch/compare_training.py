"""Trains a small SpliceAI-like network and a GRU twice from one seed: as written, and after `tileweld.accelerate`.

It plots both loss curves, prints both times, and fails if the curves part. It needs matplotlib and tqdm.
"""

import argparse
import copy
import time
from collections.abc import Callable

import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import trange

import tileweld

Batch = tuple[Tensor, Tensor]


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, taps: int, dilation: int) -> None:
        super().__init__()
        halves = [
            (
                nn.BatchNorm1d(channels),
                nn.ReLU(),
                nn.Conv1d(channels, channels, taps, dilation=dilation, padding="same"),
            )
            for _ in range(2)
        ]
        self.body = nn.Sequential(*halves[0], *halves[1])

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.body(x)
        return y


def splice_network() -> nn.Module:
    units = [ResidualUnit(32, taps, dilation) for taps, dilation in ((11, 1), (11, 4), (21, 10)) for _ in range(2)]
    return nn.Sequential(nn.Conv1d(4, 32, 1), *units, nn.Conv1d(32, 3, 1))


def made_up_genes(device: torch.device, scale: int) -> Batch:
    """Random bases. A donor is GT with a purine 30 bases on, and an acceptor AG with a pyrimidine 20 bases back."""
    bases = torch.randint(4, (scale, 160 * scale), device=device)
    a, c, g, t = (bases == base for base in range(4))
    donors = g & t.roll(-1, 1) & (a | g).roll(-30, 1)
    acceptors = a & g.roll(-1, 1) & (c | t).roll(20, 1)
    return torch.stack([a, c, g, t], 1).float(), donors + 2 * acceptors


class Recaller(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(16, 256, num_layers=2)
        self.head = nn.Linear(256, 16)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gru(x)[0])
        return logits.permute(1, 2, 0)


def echoes(device: torch.device, scale: int) -> Batch:
    """Random tokens, each to be repeated three steps later."""
    tokens = torch.randint(16, (16 * scale, scale), device=device)
    return F.one_hot(tokens, 16).float(), tokens.roll(3, 0).T


def train(model: nn.Module, draw: Callable[[], Batch], steps: int, label: str) -> tuple[Tensor, float]:
    """The losses, and the milliseconds of a step once it has warmed up."""
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    losses, start, warm_up = [], 0.0, steps // 10
    for step in trange(steps, desc=label):
        x, classes = draw()
        loss = F.cross_entropy(model(x), classes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        if step == warm_up:
            loss.item()  # waits for the GPU
            start = time.perf_counter()
    curve = torch.stack(losses).cpu()
    return curve, 1e3 * (time.perf_counter() - start) / (steps - warm_up - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", default="losses.png")
    given = parser.parse_args()
    if given.steps < 2:
        parser.error("--steps must be at least 2")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    scale = 32 if device.type == "cuda" else 2
    tasks = {"SpliceAI-like network": (splice_network, made_up_genes), "GRU": (Recaller, echoes)}
    figure, panels = plt.subplots(1, len(tasks), figsize=(9, 3.2), layout="constrained")
    gaps = []
    for panel, (name, (make, draw)) in zip(panels, tasks.items(), strict=True):
        torch.manual_seed(0)
        stock = make().to(device)
        accelerated = copy.deepcopy(stock)
        print(tileweld.accelerate(accelerated))
        curves = []
        for label, model, style in (("PyTorch", stock, "-"), ("tileweld", accelerated, "--")):
            curve, milliseconds = train(model, lambda: draw(device, scale), given.steps, f"{name}, {label}")  # noqa: B023
            print(f"{name}, {label}: {milliseconds:.2f} ms a step, last loss {curve[-1]:.4f}")
            panel.semilogy(curve, style, label=f"{label}: {milliseconds:.1f} ms a step")
            curves.append(curve)
        gaps.append(float((curves[0] - curves[1]).norm() / curves[0].norm()))
        panel.set(title=name, xlabel="step", ylabel="loss")
        panel.legend()
    figure.savefig(given.plot, dpi=100)
    print(f"the curves differ by {gaps[0]:.2%} and {gaps[1]:.2%}; see {given.plot}")
    if not all(gap < 0.05 for gap in gaps):
        raise SystemExit("the curves have parted")


if __name__ == "__main__":
    main()
