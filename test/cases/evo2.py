"""Writes evo2.safetensors: the filters of Evo 2's three kinds of Hyena block, an input and PyTorch's float64 outputs.

The tensors have the checkpoints' names, and each filter is applied as the model applies it.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

LENGTH, CHANNELS, GROUPS, MODES = 150, 4, 2, 3

Block = dict[str, Tensor]


def normal(*shape: int) -> Tensor:
    """Values that float32 holds exactly."""
    return torch.randn(shape).double()


def correlate(x: Tensor, weight: Tensor) -> Tensor:
    return functional.conv1d(x, weight, padding=weight.shape[-1] - 1, groups=x.shape[1])[..., :LENGTH]


def convolve(x: Tensor, taps: Tensor) -> Tensor:
    product = torch.fft.rfft(x, 2 * LENGTH) * torch.fft.rfft(taps, 2 * LENGTH)
    full: Tensor = torch.fft.irfft(product, 2 * LENGTH)
    return full[..., :LENGTH]


def long_filter(block: Block, x: Tensor) -> Tensor:
    if "h" not in block:
        modes = block["residues"][..., None] * torch.exp(block["log_poles"] * torch.arange(LENGTH))
        return convolve(x, modes.sum(1)) + block["D"][:, None] * x
    weight = block["h"].repeat_interleave(CHANNELS // GROUPS, 0)
    return convolve(x, weight[:, 0]) + block["D"][:, None] * x if "D" in block else correlate(x, weight)


def output(block: Block, projected: Tensor) -> Tensor:
    streams = correlate(projected, block["short_filter_weight"])
    after, before, value = streams.unflatten(1, (CHANNELS, 3)).unbind(2)
    return after * long_filter(block, before * value)


def main() -> None:
    torch.manual_seed(0)
    projected = normal(1, 3 * CHANNELS, LENGTH)
    blocks = {
        "short": {"h": normal(GROUPS, 1, 7)},
        "medium": {"h": normal(GROUPS, 1, 128), "D": normal(CHANNELS)},
        "long": {
            "log_poles": -normal(CHANNELS, MODES, 1).abs() / 16,
            "residues": normal(CHANNELS, MODES),
            "D": normal(CHANNELS),
        },
    }
    tensors = {"projected": projected.float()}
    for kind, block in blocks.items():
        block["short_filter_weight"] = normal(3 * CHANNELS, 1, 3)
        tensors |= {f"{kind}.{name}": tensor.float() for name, tensor in block.items()}
        tensors[f"{kind}.y"] = output(block, projected).contiguous()
    save_file(tensors, str(Path(__file__).with_suffix(".safetensors")))


if __name__ == "__main__":
    main()
