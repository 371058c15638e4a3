"""Writes fft_conv.safetensors: random inputs, and what PyTorch's own conv1d makes of them in float64."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

BATCH, CHANNELS, GROUPS = 2, 4, 2


def case(length: int, taps: int, lead: int) -> dict[str, torch.Tensor]:
    u, pre_gate, post_gate = torch.randn(3, BATCH, CHANNELS, length)
    filters, skip = torch.randn(GROUPS, taps), torch.randn(CHANNELS)
    w = u.double() * pre_gate.double()
    kernel = filters.double().repeat_interleave(CHANNELS // GROUPS, 0).flip(1)[:, None]
    sums = F.conv1d(F.pad(w, (taps - 1 - lead, lead)), kernel, groups=CHANNELS)
    y = post_gate.double() * (sums + skip.double()[:, None] * w)
    tensors = {"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "filter": filters, "skip": skip, "y": y}
    return {name: tensor.clone() for name, tensor in tensors.items()} | {"lead": torch.tensor([lead])}


def main() -> None:
    torch.manual_seed(0)
    cases = {"causal": case(100, 100, 0), "two_sided": case(70, 201, 100), "short": case(33, 7, 2)}
    tensors = {f"{prefix}.{name}": tensor for prefix, each in cases.items() for name, tensor in each.items()}
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
