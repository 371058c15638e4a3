from collections.abc import Sequence
from typing import Literal

from torch import Tensor
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Affine, affine, check_axes, is_channels_last, linear
from tileweld.operators.fft_conv import convolve, own_length

Form = Literal["base", "causal"]
LongFilter = tuple[Tensor, Tensor | None]
"""Taps, [groups, any count], and a skip, [channels]."""


def _short_filter(x: Tensor, weights: Fields, form: Form) -> Tensor:
    if "weight" not in weights:
        return x
    groups, taps = weights["weight"].shape
    y = convolve(x, weights["weight"].flip(1), None, 0 if form == "causal" else taps - 1 - taps // 2)
    return y + weights["bias"].repeat_interleave(x.shape[1] // groups)[:, None].to(x.dtype) if "bias" in weights else y


def _mix(value: Tensor, gates: Sequence[Tensor], weights: Fields, form: Form) -> Tensor:
    v = _short_filter(value, weights["value_filter"], form)
    gates = [_short_filter(x, own, form) for x, own in zip(gates, weights["gate_filters"], strict=True)]
    if form == "causal":
        for gate, own in zip(gates[:0:-1], weights["long_filters"], strict=True):
            v = convolve(v * gate, own["taps"], own.get("skip"))
        return v * gates[0]
    (own,) = weights["long_filters"]
    v = convolve(v, own["taps"], own.get("skip"))
    for gate in gates:
        v = v * gate
    return v


class _Mixer(Operator):
    name = "hyena_mixer"
    activations = ("value", "gates")
    differentiable = (*activations, "y")
    options = ("form", "use_cufft", "max_length", "channels")

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["value"], args["value"].shape, channels_last=is_channels_last(args["value"]))}

    def options_for(self, args: Fields) -> Fields:
        return own_length(args["value"].shape[2]) | {"channels": args["value"].shape[1]}

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        return [_mix(args["value"], args["gates"], weights, options["form"])]


class _Hyena(Operator):
    name = "hyena"
    activations = ("x",)
    differentiable = ("x", "y")
    options = ("form", "use_cufft", "max_length")
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["x"], (*args["x"].shape[:2], sizes[0]))}

    def options_for(self, args: Fields) -> Fields:
        return own_length(args["x"].shape[1])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        mixer = weights["mixer"]
        streams = linear(args["x"], weights["in_proj"]).mT.chunk(len(mixer["gate_filters"]) + 1, 1)
        value, gates = (streams[-1], streams[:-1]) if options["form"] == "causal" else (streams[0], streams[1:])
        return [linear(_mix(value, gates, mixer, options["form"]).mT, weights["out_proj"])]


_MIXER = _Mixer()
_HYENA = _Hyena()


def _mixer_weights(
    value_filter: Affine | None, gate_filters: Sequence[Affine | None], long_filters: Sequence[LongFilter]
) -> Fields:
    return {
        "value_filter": affine(value_filter),
        "gate_filters": [affine(each) for each in gate_filters],
        "long_filters": [{"taps": taps, "skip": skip} for taps, skip in long_filters],
    }


def _checked(options: Fields) -> Fields:
    if options["form"] not in ("base", "causal"):
        raise ValueError(f"form is {options['form']}; expected base or causal")
    return options


def mixer_layer(
    value_filter: Affine | None,
    gate_filters: Sequence[Affine | None],
    long_filters: Sequence[LongFilter],
    options: Fields,
) -> Layer:
    return Layer(_MIXER, _mixer_weights(value_filter, gate_filters, long_filters), _checked(options))


def hyena_layer(
    in_proj: Affine,
    value_filter: Affine | None,
    gate_filters: Sequence[Affine | None],
    long_filters: Sequence[LongFilter],
    out_proj: Affine,
    options: Fields,
) -> Layer:
    mixer = _mixer_weights(value_filter, gate_filters, long_filters)
    weights = {"in_proj": affine(in_proj), "mixer": mixer, "out_proj": affine(out_proj)}
    return Layer(_HYENA, weights, _checked(options), [weights["out_proj"]["weight"].shape[0]])


def hyena_mixer(
    value: Tensor,
    gates: Sequence[Tensor],
    *,
    long_filters: Sequence[LongFilter],
    value_filter: Affine | None = None,
    gate_filters: Sequence[Affine | None] | None = None,
    form: Form = "base",
    use_cufft: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """Hyena between its projections, on streams of [batch, channels, length]. A short filter is [groups, taps].

    In the base form, y = conv(v) g[0] g[1] ..., with one long filter and centred short ones. In the causal form,
    v = conv(v g) for each gate from the last to the second, each with its own long filter, and then y = v g[0].
    """
    check_axes("value", value, "batch, channels, length")
    gate_filters = [None] * len(gates) if gate_filters is None else gate_filters
    layer = mixer_layer(value_filter, gate_filters, long_filters, {"form": form, "use_cufft": use_cufft, **options})
    return layer({"value": value, "gates": list(gates)})[0]


def hyena(
    x: Tensor,
    *,
    in_proj: Affine,
    gate_filters: Sequence[Affine | None],
    long_filters: Sequence[LongFilter],
    out_proj: Affine,
    value_filter: Affine | None = None,
    form: Form = "base",
    use_cufft: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """`hyena_mixer` between two linear layers, on [batch, length, inputs].

    `in_proj` gives the value first in the base form, and last in the causal form.
    """
    check_axes("x", x, "batch, length, inputs")
    settings = {"form": form, "use_cufft": use_cufft, **options}
    return hyena_layer(in_proj, value_filter, gate_filters, long_filters, out_proj, settings)({"x": x})[0]
