from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Activation, activate, activation, as_lengths, check_axes, is_channels_last, within

Padding = Literal["same", "causal", "valid"] | tuple[int, int]
Source = int | Literal["previous", "stack_input"]

_STACK_INPUT = -2


class Norm(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * weight + bias, channel by channel. Any part may be missing."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None


class Block(NamedTuple):
    """last(after(norm_after(conv(pad(before(norm(x)))))) + residual). `weight` is [out, in, taps].

    With `batch_statistics`, `norm` takes the batch's mean and variance. If it has its own, they move towards those by
    `momentum`, as in `torch.nn.BatchNorm1d`.
    """

    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    norm_after: Norm | None = None
    dilation: int = 1
    padding: Padding = "same"
    before: Activation = "relu"
    after: Activation = "none"
    last: Activation = "none"
    epsilon: float = 1e-5
    batch_statistics: bool = False
    momentum: float | Tensor = 0.1


class Stage(NamedTuple):
    """A block of a stack. It reads earlier stages by their index, and may write or add to one of the outputs."""

    block: Block
    input: Source = "previous"
    residual: Source | None = None
    output: int | None = None
    output_scale: float = 1.0
    accumulate: bool = False


def _describe(block: Block) -> tuple[Fields, Fields, int]:
    """A block's weights and options, and the steps that it adds to the length."""

    def norm(given: Norm | None, with_statistics: bool) -> Fields:
        names = Norm._fields if with_statistics else Norm._fields[:2]
        return {} if given is None else dict(zip(names, given, strict=False))

    check_axes("weight", block.weight, "out, in, taps")
    reach = block.dilation * (block.weight.shape[2] - 1)
    named = {"same": (reach // 2, reach - reach // 2), "causal": (reach, 0), "valid": (0, 0)}
    if isinstance(block.padding, str) and block.padding not in named:
        raise ValueError(f"padding is {block.padding}; expected same, causal, valid, or (left, right)")
    left, right = named[block.padding] if isinstance(block.padding, str) else block.padding
    weights = {"weight": block.weight, "bias": block.bias}
    norms = {"norm": norm(block.norm, not block.batch_statistics), "norm_after": norm(block.norm_after, True)}
    options = {
        "dilation": block.dilation,
        "padding": "custom",
        "pad_left": left,
        "pad_right": right,
        "before": activation(block.before),
        "after": activation(block.after),
        "last": activation(block.last),
        "epsilon": block.epsilon,
        "batch_statistics": block.batch_statistics,
    }
    return {**weights, **norms}, options, left + right - reach


def _normalise(x: Tensor, norm: Fields, epsilon: float) -> Tensor:
    y = x
    if "mean" in norm:
        y = (y - norm["mean"][:, None]) * (norm["variance"][:, None] + epsilon).rsqrt()
    y = y * norm["weight"][:, None] if "weight" in norm else y
    return (y + norm["bias"][:, None] if "bias" in norm else y).to(x.dtype)


def _plain_block(
    x: Tensor, residual: Tensor | None, lengths: Tensor | None, weights: Fields, options: Fields
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """The result, its lengths, and any mean and unbiased variance."""
    x, norm, statistics = within(lengths, x), weights["norm"], []
    if options["batch_statistics"]:
        wide = x.to(_statistics_type(x))
        count = within(lengths, torch.ones_like(wide[:, :1])).sum()
        mean = wide.sum((0, 2)) / count.clamp(1)
        squares = within(lengths, wide - mean[:, None]).square().sum((0, 2))
        norm = {**norm, "mean": mean, "variance": squares / count.clamp(1)}
        statistics = [mean.detach(), (squares / (count - 1).clamp(1)).detach()]
    activated = within(lengths, activate(_normalise(x, norm, options["epsilon"]), options["before"]))
    padded = F.pad(activated, (options["pad_left"], options["pad_right"]))
    y = F.conv1d(padded, weights["weight"], weights.get("bias"), dilation=options["dilation"])
    y = activate(_normalise(y, weights["norm_after"], options["epsilon"]), options["after"])
    if lengths is not None:
        lengths = lengths.clamp(0, x.shape[2]) + (y.shape[2] - x.shape[2])
    if residual is not None:
        y = y + within(lengths, residual.narrow(2, (residual.shape[2] - y.shape[2]) // 2, y.shape[2]))
    return within(lengths, activate(y, options["last"])), lengths, statistics


def _statistics_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _result(x: Tensor, channels: int, growth: int, allocate: Allocate, zeros: bool = False) -> Tree:
    shape = x.shape[0], channels, torch.sym_max(x.shape[2] + growth, 0)
    return allocate(x, shape, channels_last=is_channels_last(x), zeros=zeros)


def _running(x: Tensor, channels: int, allocate: Allocate) -> Fields:
    """Running statistics that become the batch's own, since a custom operator with a gradient may change no input."""
    if channels == 0:
        return {}
    return {name: allocate(x, (channels,), _statistics_type(x), zeros=True) for name in ("mean", "variance")} | {
        "momentum": 1
    }


class _Convolution(Operator):
    name = "dilated_conv"
    activations = ("x", "residual")
    differentiable = ("x", "residual", "y")
    options = ("dilation", "padding", "pad_left", "pad_right", "before", "after", "last", "epsilon", "batch_statistics")
    tf32_switch = "conv"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        channels, growth, measured = sizes
        y = {"y": _result(args["x"], channels, growth, allocate)}
        return y | {"running": _running(args["x"], measured, allocate)} if measured else y

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return bool(sizes[2])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        y, _, statistics = _plain_block(args["x"], args.get("residual"), args.get("lengths"), weights, options)
        return [y, *statistics]


class _Stack(Operator):
    name = "dilated_conv_stack"
    activations = ("x",)
    differentiable = ("x", "outputs")
    options = ()
    tf32_switch = "conv"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        x = args["x"]
        made = {"outputs": [_result(x, channels, growth, allocate, zeros) for channels, growth, zeros in sizes[0]]}
        return made | {"running": [_running(x, each, allocate) for each in sizes[1]]} if sizes[1] else made

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return bool(sizes[1])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        results = {_STACK_INPUT: (args["x"], args.get("lengths"))}
        outputs: dict[int, Tensor] = {}
        statistics = []
        for index, stage in enumerate(weights):
            x, lengths = results[stage["input"]]
            residual = results[stage["residual"]][0] if "residual" in stage else None
            y, lengths, measured = _plain_block(x, residual, lengths, stage["weights"], stage)
            results[index] = y, lengths
            statistics += measured
            if "output" in stage:
                scaled = y if stage["output_scale"] == 1 else y * stage["output_scale"]
                adds = stage["accumulate"] and stage["output"] in outputs
                outputs[stage["output"]] = outputs[stage["output"]] + scaled if adds else scaled
        return [outputs[index] for index in range(len(outputs))] + statistics


_CONVOLUTION = _Convolution()
_STACK = _Stack()


def _update(blocks: Sequence[Block], statistics: Sequence[Tensor]) -> None:
    by_momentum: dict[float, tuple[list[Tensor], list[Tensor]]] = {}
    measured = [block for block in blocks if block.batch_statistics]
    with torch.no_grad():
        for i, block in enumerate(measured):
            for running, new in zip(block.norm[2:] if block.norm else (), statistics[2 * i : 2 * i + 2], strict=False):
                if running is None:
                    continue
                if isinstance(block.momentum, Tensor) or torch.compiler.is_compiling():
                    running.add_(block.momentum * (new - running))
                else:
                    olds, news = by_momentum.setdefault(block.momentum, ([], []))
                    olds.append(running)
                    news.append(new.to(running.dtype))
        for momentum, (olds, news) in by_momentum.items():
            torch._foreach_lerp_(olds, news, momentum)


def stack_layer(stages: Sequence[Stage], options: Fields) -> Layer:
    described = []
    results = {_STACK_INPUT: (None, 0)}  # channels and growth
    outputs: dict[int, tuple[int, int, bool]] = {}
    for index, stage in enumerate(stages):
        sources = {"previous": index - 1 if index > 0 else _STACK_INPUT, "stack_input": _STACK_INPUT}
        source, residual = (sources.get(s, s) if isinstance(s, str) else s for s in (stage.input, stage.residual))
        if source not in results or (residual is not None and residual not in results):
            raise ValueError(f"stage {index} reads {stage.input} and {stage.residual}; expected earlier stages")
        weights, own, growth = _describe(stage.block)
        results[index] = stage.block.weight.shape[0], results[source][1] + growth  # type: ignore[assignment]
        if stage.output is not None and stage.output not in outputs:
            outputs[stage.output] = (*results[index], stage.accumulate)  # type: ignore[assignment]
        wiring = {"output": stage.output, "output_scale": stage.output_scale, "accumulate": stage.accumulate}
        described.append({"weights": weights, **own, "input": source, "residual": residual, **wiring})
    if not outputs or any(index not in outputs for index in range(len(outputs))):
        raise ValueError(f"the stages write the outputs {list(outputs)}; expected each from 0 on, and at least one")
    measured = [stage.block.weight.shape[1] if stage.block.batch_statistics else 0 for stage in stages]
    sizes = [outputs[index] for index in range(len(outputs))], measured if any(measured) else []
    return Layer(_STACK, described, options, sizes)


def run_stack(layer: Layer, blocks: Sequence[Block], x: Tensor, lengths: Tensor | None) -> list[Tensor]:
    """`blocks` are needed only where some take the batch's statistics."""
    check_axes("x", x, "batch, channels, length")
    results = layer({"x": x, "lengths": as_lengths(lengths, x)})
    count = len(layer.sizes[0])
    if len(results) > count:
        _update(blocks, results[count:])
    return results[:count]


def dilated_conv(
    x: Tensor,
    block: Block,
    *,
    residual: Tensor | None = None,
    lengths: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """One block on x, [batch, channels, length]. The result is channels last if x is, which is the fastest.

    A longer residual is cropped to its middle. With `lengths`, each sample gets what it would alone, and then zeros.
    """
    check_axes("x", x, "batch, channels, length")
    weights, own, growth = _describe(block)
    sizes = block.weight.shape[0], growth, block.weight.shape[1] if block.batch_statistics else 0
    layer = Layer(_CONVOLUTION, weights, {**own, **options}, sizes)
    y, *statistics = layer({"x": x, "residual": residual, "lengths": as_lengths(lengths, x)})
    if statistics:
        _update([block], statistics)
    return y


def dilated_conv_stack(
    x: Tensor, stages: Sequence[Stage], *, lengths: Tensor | None = None, **options: Unpack[Options]
) -> list[Tensor]:
    """Many blocks as one operator. Returns the outputs that the stages name."""
    return run_stack(stack_layer(stages, {**options}), [stage.block for stage in stages], x, lengths)
