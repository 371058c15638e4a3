"""Writes hyena.safetensors: a layer of each form, with an input and PyTorch's float64 output.

The causal layer is stored under HyenaDNA's tensor names, with the outputs of its standalone code and of its training
code. Every convolution here is a direct sum.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

BATCH, LENGTH, POSITIONS, CHANNELS, ORDER, WIDTH = 2, 75, 90, 8, 3, 16
SHIFT = 0.05

Layer = dict[str, Tensor]


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    """Values that float32 holds exactly."""
    return (torch.randn(shape) * scale).double()


def add_linear(layer: Layer, name: str, outputs: int, inputs: int) -> None:
    layer[f"{name}.weight"] = normal(outputs, inputs, scale=inputs**-0.5)
    layer[f"{name}.bias"] = normal(outputs, scale=0.1)


def linear(layer: Layer, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, layer[f"{name}.weight"], layer.get(f"{name}.bias"))


def depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, left: int) -> Tensor:
    padded = functional.pad(x, (left, weight.shape[-1] - 1 - left))
    return functional.conv1d(padded, weight, bias, groups=x.shape[1])


def long_conv(x: Tensor, taps: Tensor) -> Tensor:
    return depthwise(x, taps.flip(-1)[:, None], None, taps.shape[-1] - 1)


def new_layer(filtered_streams: int, short_taps: int) -> Layer:
    layer = {"x": normal(BATCH, LENGTH, CHANNELS)}
    add_linear(layer, "in_proj", (ORDER + 1) * CHANNELS, CHANNELS)
    add_linear(layer, "out_proj", CHANNELS, CHANNELS)
    layer["short_filter.weight"] = normal(filtered_streams * CHANNELS, 1, short_taps)
    layer["short_filter.bias"] = normal(filtered_streams * CHANNELS)
    return layer


def base_layer() -> Layer:
    short_taps = 4
    layer = new_layer(ORDER, short_taps)
    add_linear(layer, "hidden", WIDTH, 1)
    add_linear(layer, "output", CHANNELS, WIDTH)

    positions = torch.linspace(0, 1, POSITIONS, dtype=torch.float64)[:LENGTH, None]
    taps = linear(layer, "output", functional.silu(linear(layer, "hidden", positions))).T
    streams = linear(layer, "in_proj", layer["x"]).mT
    gates = depthwise(streams[:, CHANNELS:], layer["short_filter.weight"], layer["short_filter.bias"], short_taps // 2)
    mixed = long_conv(streams[:, :CHANNELS], taps) * gates.unflatten(1, (ORDER, CHANNELS)).prod(1)
    layer["y"] = linear(layer, "out_proj", mixed.mT)
    return layer


def causal_layer() -> Layer:
    short_taps, features, rows = 3, 5, (ORDER - 1) * CHANNELS
    network = "filter_fn.implicit_filter"
    layer = new_layer(ORDER + 1, short_taps)
    add_linear(layer, f"{network}.0", WIDTH, features)
    add_linear(layer, f"{network}.2", WIDTH, WIDTH)
    layer[f"{network}.4.weight"] = normal(rows, WIDTH, scale=1 / WIDTH)
    layer[f"{network}.1.freq"] = normal(1, WIDTH, scale=4)
    layer["filter_fn.pos_emb.z"] = normal(1, POSITIONS, features)
    layer["filter_fn.pos_emb.t"] = torch.linspace(0, 1, POSITIONS).double()[None, :, None]
    layer["filter_fn.modulation.deltas"] = normal(1, 1, rows, scale=5)
    layer["filter_fn.bias"] = normal(rows)

    layer["y"] = hyenadna_output(layer, torch.arange(rows).view(ORDER - 1, CHANNELS), SHIFT)
    layer["y_training"] = hyenadna_output(layer, torch.arange(rows).view(CHANNELS, ORDER - 1).T, 0.0)
    return layer


def hyenadna_output(layer: Layer, rows_of_step: Tensor, shift: float) -> Tensor:
    """Row i of `rows_of_step` names the filter network's outputs that serve the i-th convolution."""
    network = "filter_fn.implicit_filter"
    hidden = layer["filter_fn.pos_emb.z"][0, :LENGTH]
    for index in (0, 2):
        hidden = torch.sin(layer[f"{network}.1.freq"] * linear(layer, f"{network}.{index}", hidden))
    window = torch.exp(-layer["filter_fn.pos_emb.t"][0, :LENGTH] * layer["filter_fn.modulation.deltas"][0].abs())
    taps = (linear(layer, f"{network}.4", hidden) * (window + shift)).T

    projected = linear(layer, "in_proj", layer["x"]).mT
    weight = layer["short_filter.weight"]
    *gates, value = depthwise(projected, weight, layer["short_filter.bias"], weight.shape[-1] - 1).split(CHANNELS, 1)
    for rows in rows_of_step:
        value = value * gates.pop()
        value = long_conv(value, taps[rows]) + layer["filter_fn.bias"][rows, None] * value
    return linear(layer, "out_proj", (value * gates.pop()).mT)


def main() -> None:
    torch.manual_seed(0)
    tensors = {
        f"{form}.{name}": (tensor if name.startswith("y") else tensor.float()).contiguous()
        for form, layer in (("base", base_layer()), ("causal", causal_layer()))
        for name, tensor in layer.items()
    }
    save_file(tensors, str(Path(__file__).with_suffix(".safetensors")), {"shift": str(SHIFT)})


if __name__ == "__main__":
    main()
