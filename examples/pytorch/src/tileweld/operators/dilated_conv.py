from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Activation, activation, as_lengths, check_axes, is_channels_last
from tileweld.plain import dilated_conv as plain

Padding = Literal["same", "causal", "valid"] | tuple[int, int]
Source = int | Literal["previous", "stack_input"]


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

    With `upsample`, the convolution is a transposed one: `weight` is [in, out, taps], and `padding` is what it cuts.
    `gate` takes the place of `after`: tanh of the first half of the channels times sigmoid of the second.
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
    stride: int = 1
    upsample: int = 1
    gate: bool = False


class Stage(NamedTuple):
    """A block of a stack. It reads earlier stages by their index, and may write or add to one of the outputs.

    Its result is `scale` times the block's, plus the `addend`. `sample_bias` is an index of the call's `sample_biases`.
    """

    block: Block
    input: Source = "previous"
    residual: Source | None = None
    output: int | None = None
    output_scale: float = 1.0
    accumulate: bool = False
    sample_bias: int | None = None
    scale: float = 1.0
    addend: Source | None = None


class _Shape(NamedTuple):
    """Of a result: its channels, and the resamplings that lead to its length."""

    channels: int
    steps: tuple[tuple[int, int, int], ...] = ()

    def after(self, block: Block, options: Fields) -> "_Shape":
        upsample, growth, stride = plain.resampling(options, block.weight.shape[2])
        earlier = self.steps
        if earlier and earlier[-1][2] == 1:
            earlier, upsample, growth = earlier[:-1], earlier[-1][0] * upsample, earlier[-1][1] * upsample + growth
        sums = block.weight.shape[1 if block.upsample > 1 else 0]
        return _Shape(sums // 2 if block.gate else sums, (*earlier, (upsample, growth, stride)))


def _describe(block: Block) -> tuple[Fields, Fields]:
    """A block's weights and options."""

    def norm(given: Norm | None, with_statistics: bool) -> Fields:
        names = Norm._fields if with_statistics else Norm._fields[:2]
        return {} if given is None else dict(zip(names, given, strict=False))

    check_axes("weight", block.weight, "out, in, taps")
    if min(block.stride, block.upsample) < 1 or (block.upsample > 1 and max(block.stride, block.dilation) > 1):
        raise ValueError("expected a stride and an upsample from 1 on, and no stride or dilation with upsample")
    taps = block.weight.shape[2]
    reach = taps - block.upsample if block.upsample > 1 else block.dilation * (taps - 1)
    causal = (0, reach) if block.upsample > 1 else (reach, 0)
    named = {"same": (reach // 2, reach - reach // 2), "causal": causal, "valid": (0, 0)}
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
        "stride": block.stride if block.stride > 1 else None,
        "upsample": block.upsample if block.upsample > 1 else None,
        "gate": block.gate or None,
    }
    return {**weights, **norms}, options


def _result(x: Tensor, shape: Tree, allocate: Allocate, zeros: bool = False) -> Tree:
    channels, steps = shape
    length = x.shape[2]
    for upsample, growth, stride in steps:
        grown = length * upsample + growth
        length = ((grown if growth >= 0 else torch.sym_max(grown, 0)) + stride - 1) // stride
    return allocate(x, (x.shape[0], channels, length), channels_last=is_channels_last(x), zeros=zeros)


def _running(x: Tensor, channels: int, allocate: Allocate) -> Fields:
    """Running statistics that become the batch's own, since a custom operator with a gradient may change no input."""
    if channels == 0:
        return {}
    return {name: allocate(x, (channels,), plain.statistics_type(x), zeros=True) for name in ("mean", "variance")} | {
        "momentum": 1
    }


class _Convolution(Operator):
    name = "dilated_conv"
    activations = ("x", "residual")
    differentiable = ("x", "residual", "y")
    options = ("pad_left", "pad_right", *Block._fields[4:])
    tf32_switch = "conv"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        shape, measured = sizes
        y = {"y": _result(args["x"], shape, allocate)}
        return y | {"running": _running(args["x"], measured, allocate)} if measured else y

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return bool(sizes[1])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        y, _, statistics = plain.block(
            args["x"], weights, options, *map(args.get, ("lengths", "residual", "sample_bias"))
        )
        return [y, *statistics]


class _Stack(Operator):
    name = "dilated_conv_stack"
    activations = ("x",)
    differentiable = ("x", "outputs")
    options = ()
    tf32_switch = "conv"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        x = args["x"]
        made = {"outputs": [_result(x, shape, allocate, zeros) for shape, zeros in sizes[0]]}
        return made | {"running": [_running(x, each, allocate) for each in sizes[1]]} if sizes[1] else made

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return bool(sizes[1])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        return plain.stack(weights, args)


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
    results = {plain.STACK_INPUT: _Shape(0)}
    outputs: dict[int, tuple[_Shape, bool]] = {}
    for index, stage in enumerate(stages):
        named = {"previous": index - 1 if index > 0 else plain.STACK_INPUT, "stack_input": plain.STACK_INPUT}
        sources: Fields = {"input": stage.input, "residual": stage.residual, "addend": stage.addend}
        for name, source in sources.items():
            sources[name] = named.get(source, source)
            if sources[name] not in results and (source is not None or name == "input"):
                raise ValueError(f"stage {index} reads {source} as its {name}; expected an earlier stage")
        weights, own = _describe(stage.block)
        results[index] = results[sources["input"]].after(stage.block, own)
        if stage.output is not None and stage.output not in outputs:
            outputs[stage.output] = results[index], stage.accumulate
        wiring = {"output": stage.output, "output_scale": stage.output_scale, "accumulate": stage.accumulate}
        extras = {"sample_bias": stage.sample_bias, "scale": None if stage.scale == 1 else stage.scale}
        described.append({"weights": weights, **own, **sources, **wiring, **extras})
    if not outputs or any(index not in outputs for index in range(len(outputs))):
        raise ValueError(f"the stages write the outputs {list(outputs)}; expected each from 0 on, and at least one")
    measured = [stage.block.weight.shape[1] if stage.block.batch_statistics else 0 for stage in stages]
    sizes = [outputs[index] for index in range(len(outputs))], measured if any(measured) else []
    return Layer(_STACK, described, options, sizes)


def run_stack(
    layer: Layer, blocks: Sequence[Block], x: Tensor, lengths: Tensor | None, sample_biases: Sequence[Tensor] = ()
) -> list[Tensor]:
    """`blocks` are needed only where some take the batch's statistics."""
    check_axes("x", x, "batch, channels, length")
    results = layer({"x": x, "lengths": as_lengths(lengths, x), "sample_biases": list(sample_biases) or None})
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
    sample_bias: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """One block on x, [batch, channels, length]. The result is channels last if x is, which is the fastest.

    A longer residual is cropped to its middle. With `lengths`, each sample gets what it would alone, and then zeros.
    `sample_bias`, [batch, out], is added before `after` or the gate.
    """
    check_axes("x", x, "batch, channels, length")
    weights, own = _describe(block)
    sizes = _Shape(0).after(block, own), block.weight.shape[1] if block.batch_statistics else 0
    layer = Layer(_CONVOLUTION, weights, {**own, **options}, sizes)
    y, *statistics = layer(
        {"x": x, "residual": residual, "lengths": as_lengths(lengths, x), "sample_bias": sample_bias}
    )
    if statistics:
        _update([block], statistics)
    return y


def dilated_conv_stack(
    x: Tensor,
    stages: Sequence[Stage],
    *,
    lengths: Tensor | None = None,
    sample_biases: Sequence[Tensor] = (),
    **options: Unpack[Options],
) -> list[Tensor]:
    """Many blocks as one operator. Returns the outputs that the stages name."""
    return run_stack(stack_layer(stages, {**options}), [stage.block for stage in stages], x, lengths, sample_biases)
