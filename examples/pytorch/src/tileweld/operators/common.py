"""The weights and activations that more than one operator takes."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tileweld._trees import Fields

Affine = tuple[Tensor | None, Tensor | None]
"""The weight and the bias of a linear layer, a short filter or a norm, in PyTorch's layout."""

Activation = (
    Literal["none", "relu", "leaky_relu", "gelu", "gelu_tanh", "gelu_sigmoid", "silu", "tanh", "sigmoid", "softplus"]
    | Literal["elu", "selu"]
    | tuple[Literal["leaky_relu"], float]
)

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_sigmoid": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "elu": F.elu,
    "selu": F.selu,
}


def affine(pair: Affine | None) -> Fields:
    return {} if pair is None else {"weight": pair[0], "bias": pair[1]}


def linear(x: Tensor, layer: Fields) -> Tensor:
    return F.linear(x, layer["weight"], layer.get("bias"))


def activation(given: Activation) -> Fields:
    kind, slope = (given, None) if isinstance(given, str) else given
    if kind not in _FUNCTIONS:
        raise ValueError(f"there is no activation {kind}; expected one of {', '.join(_FUNCTIONS)}")
    return {"kind": kind, "negative_slope": slope}


def activate(x: Tensor, function: Fields) -> Tensor:
    if function["kind"] == "leaky_relu":
        return F.leaky_relu(x, function.get("negative_slope", 0.01))
    return _FUNCTIONS[function["kind"]](x)


def as_lengths(lengths: Tensor | None, like: Tensor) -> Tensor | None:
    if lengths is None:
        return None
    if lengths.is_floating_point():
        raise TypeError(f"lengths is {lengths.dtype}; expected integers")
    narrow = lengths if lengths.dtype == torch.int32 else lengths.long().clamp(0, 2**31 - 1)
    return narrow.to(like.device, torch.int32)


def within(lengths: Tensor | None, x: Tensor) -> Tensor:
    """[batch, channels, length] with zeros past each sample's end."""
    if lengths is None:
        return x
    return torch.where(torch.arange(x.shape[2], device=x.device) < lengths[:, None, None], x, 0)


def is_channels_last(x: Tensor) -> bool:
    strides = x.stride()
    return x.shape[1] > 1 and strides[1] < strides[2]


def check_axes(name: str, x: Tensor, axes: str) -> None:
    if x.dim() != axes.count(",") + 1:
        raise ValueError(f"{name} has {x.dim()} axes; expected [{axes}]")
