from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tileweld._trees import Fields, Tree
from tileweld.operators.common import activate, within

STACK_INPUT = -2


def resampling(options: Fields, taps: int) -> tuple[int, int, int]:
    """A block multiplies the length by the first, adds the second, and divides by the third, rounding up."""
    padding = options["pad_left"] + options["pad_right"]
    if upsample := options.get("upsample"):
        return upsample, taps - upsample - padding, 1
    return 1, padding - options["dilation"] * (taps - 1), options.get("stride") or 1


def _normalise(x: Tensor, norm: Fields, epsilon: float) -> Tensor:
    y = x
    if "mean" in norm:
        y = (y - norm["mean"][:, None]) * (norm["variance"][:, None] + epsilon).rsqrt()
    y = y * norm["weight"][:, None] if "weight" in norm else y
    return (y + norm["bias"][:, None] if "bias" in norm else y).to(x.dtype)


def _length_after(length: Any, options: Fields, taps: int) -> Any:
    upsample, growth, stride = resampling(options, taps)
    return (length * upsample + growth + stride - 1) // stride


def _convolve(x: Tensor, weights: Fields, options: Fields) -> Tensor:
    weight, bias, left, right = weights["weight"], weights.get("bias"), options["pad_left"], options["pad_right"]
    if "upsample" in options:
        return F.pad(F.conv_transpose1d(x, weight, bias, options["upsample"]), (-left, -right))
    return F.conv1d(F.pad(x, (left, right)), weight, bias, options.get("stride", 1), dilation=options["dilation"])


def block(
    x: Tensor,
    weights: Fields,
    options: Fields,
    lengths: Tensor | None,
    residual: Tensor | None,
    sample_bias: Tensor | None,
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The result, its lengths, and any mean and unbiased variance."""
    x, norm, statistics = within(lengths, x), weights["norm"], []
    if options["batch_statistics"]:
        wide = x.to(statistics_type(x))
        count = within(lengths, torch.ones_like(wide[:, :1])).sum()
        mean = wide.sum((0, 2)) / count.clamp(1)
        squares = within(lengths, wide - mean[:, None]).square().sum((0, 2))
        norm = {**norm, "mean": mean, "variance": squares / count.clamp(1)}
        statistics = [mean.detach(), (squares / (count - 1).clamp(1)).detach()]
    activated = within(lengths, activate(_normalise(x, norm, options["epsilon"]), options["before"]))
    y = _normalise(_convolve(activated, weights, options), weights["norm_after"], options["epsilon"])
    y = activate(y if sample_bias is None else y + sample_bias[..., None].to(y.dtype), options["after"])
    if "gate" in options:
        values, gates = y.chunk(2, 1)
        y = values.tanh() * gates.sigmoid()
    if lengths is not None:
        lengths = _length_after(lengths.clamp(0, x.shape[2]), options, weights["weight"].shape[2])
    if residual is not None:
        y = y + within(lengths, residual.narrow(2, (residual.shape[2] - y.shape[2]) // 2, y.shape[2]))
    return within(lengths, activate(y, options["last"])), lengths, statistics


def statistics_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def stack(stages: Tree, args: Fields) -> list[Tensor]:
    results = {STACK_INPUT: (args["x"], args.get("lengths"))}
    outputs: dict[int, Tensor] = {}
    statistics = []
    for index, stage in enumerate(stages):
        x, lengths = results[stage["input"]]
        residual = results[stage["residual"]][0] if "residual" in stage else None
        sample_bias = args["sample_biases"][stage["sample_bias"]] if "sample_bias" in stage else None
        y, lengths, measured = block(x, stage["weights"], stage, lengths, residual, sample_bias)
        y = y * stage["scale"] if "scale" in stage else y
        y = y + results[stage["addend"]][0] if "addend" in stage else y
        results[index] = y, lengths
        statistics += measured
        if "output" in stage:
            scaled = y if stage["output_scale"] == 1 else y * stage["output_scale"]
            adds = stage["accumulate"] and stage["output"] in outputs
            outputs[stage["output"]] = outputs[stage["output"]] + scaled if adds else scaled
    return [outputs[index] for index in range(len(outputs))] + statistics
