"""Trains the flow of flow.cpp by flow matching: Gaussian noise at t = 0, a checkerboard at t = 1.

    python train_flow.py flow.safetensors

It takes about half a minute on one CPU core.
"""

import sys
from itertools import pairwise

import torch
from safetensors.torch import save_file
from torch import nn

WIDTH, HIDDEN_LAYERS = 64, 4
ITERATIONS, BATCH, LEARNING_RATE = 16_000, 512, 1e-2


def checkerboard(count: int) -> torch.Tensor:
    """Points spread evenly over the eight dark squares of a 4 x 4 board that covers [-2, 2] x [-2, 2]."""
    column = torch.randint(4, (count,))
    row = 2 * torch.randint(2, (count,)) + column % 2
    return torch.stack([column, row], 1) + torch.rand(count, 2) - 2


def main(path: str) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    widths = [3] + [WIDTH] * HIDDEN_LAYERS + [2]
    layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
    optimizer = torch.optim.Adam(layers.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, total_steps=ITERATIONS, pct_start=0.05, cycle_momentum=False
    )
    for _ in range(ITERATIONS):
        # Late times are drawn more often: that is where the edges of the squares form.
        noise, target, t = torch.randn(BATCH, 2), checkerboard(BATCH), torch.rand(BATCH, 1).sqrt()
        h = torch.cat([torch.lerp(noise, target, t), t], 1)
        for index, layer in enumerate(layers):
            h = layer(h if index == 0 else nn.functional.silu(h))
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.mse_loss(h, target - noise))
        optimizer.step()
        schedule.step()
    save_file({f"layer.{name}": value for name, value in layers.state_dict().items()}, path)


if __name__ == "__main__":
    main(sys.argv[1])
