from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Affine, affine, as_lengths, check_axes, is_channels_last, linear
from tileweld.operators.fft_conv import own_length
from tileweld.plain.hyena import mix

Form = Literal["base", "causal"]


class Modes(NamedTuple):
    """Evo 2's long filter: tap t is the sum over the modes of residue exp(log_pole t). Both are [groups, modes]."""

    log_poles: Tensor
    residues: Tensor


LongFilter = tuple[Tensor | Modes, Tensor | None]
"""Taps, [groups, any count], or their modes; and a skip, [channels]."""


@dataclass
class HyenaState:
    """What one call leaves for the next. Each updates `tensor` in place, so a CUDA graph can replay a step."""

    tensor: Tensor | None = None
    """[batch, channels, entries]; None, like zeros, stands for no past."""


def _final_state(args: Fields, allocate: Allocate) -> Fields:
    if "initial_state" not in args:
        return {}
    return {"final_state": allocate(args["initial_state"], args["initial_state"].shape)}


class _Mixer(Operator):
    name = "hyena_mixer"
    activations = ("value", "gates")
    differentiable = (*activations, "y")
    options = ("form", "use_cufft", "max_length", "stateful", "channels")

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        y = allocate(args["value"], args["value"].shape, channels_last=is_channels_last(args["value"]))
        return {"y": y} | _final_state(args, allocate)

    def options_for(self, args: Fields) -> Fields:
        return own_length(args["value"].shape[2]) | {"channels": args["value"].shape[1]}

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        return mix(args["value"], args["gates"], weights, options["form"], args)


class _Hyena(Operator):
    name = "hyena"
    activations = ("x",)
    differentiable = ("x", "y")
    options = ("form", "use_cufft", "max_length", "stateful")
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["x"], (*args["x"].shape[:2], sizes[1]))} | _final_state(args, allocate)

    def options_for(self, args: Fields) -> Fields:
        return own_length(args["x"].shape[1])

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        mixer = weights["mixer"]
        streams = linear(args["x"], weights["in_proj"]).mT.chunk(len(mixer["gate_filters"]) + 1, 1)
        value, gates = (streams[-1], streams[:-1]) if options["form"] == "causal" else (streams[0], streams[1:])
        y, *state = mix(value, gates, mixer, options["form"], args)
        return [linear(y.mT, weights["out_proj"]), *state]


_MIXER = _Mixer()
_HYENA = _Hyena()


def _mixer_weights(
    value_filter: Affine | None, gate_filters: Sequence[Affine | None], long_filters: Sequence[LongFilter]
) -> tuple[Fields, int]:
    """Also returns the entries of a state."""
    short = [affine(each) for each in (value_filter, *gate_filters)]
    long = [
        {
            "taps": {"log_poles": taps.log_poles, "residues": taps.residues} if isinstance(taps, Modes) else taps,
            "skip": skip,
        }
        for taps, skip in long_filters
    ]
    entries = sum(each["weight"].shape[-1] - 1 for each in short if each.get("weight") is not None)
    entries += sum(
        taps.residues.shape[-1] if isinstance(taps, Modes) else taps.shape[-1] - 1 for taps, _ in long_filters
    )
    return {"value_filter": short[0], "gate_filters": short[1:], "long_filters": long}, entries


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
    weights, entries = _mixer_weights(value_filter, gate_filters, long_filters)
    return Layer(_MIXER, weights, _checked(options), [entries if options.get("stateful") else 0])


def hyena_layer(
    in_proj: Affine,
    value_filter: Affine | None,
    gate_filters: Sequence[Affine | None],
    long_filters: Sequence[LongFilter],
    out_proj: Affine,
    options: Fields,
) -> Layer:
    mixer, entries = _mixer_weights(value_filter, gate_filters, long_filters)
    weights = {"in_proj": affine(in_proj), "mixer": mixer, "out_proj": affine(out_proj)}
    return Layer(
        _HYENA,
        weights,
        _checked(options),
        [entries if options.get("stateful") else 0, *weights["out_proj"]["weight"].shape],
    )


def run_hyena(layer: Layer, args: Fields, channels: int, state: HyenaState | None, lengths: Tensor | None) -> Tensor:
    if state is None:
        if lengths is not None:
            raise ValueError("lengths is given; expected it only with a state")
        return layer(args)[0]
    if not layer.options.get("stateful"):
        raise ValueError("a state is given; expected a module that was frozen with stateful")
    x = next(iter(args.values()))
    shape = x.shape[0], channels, layer.sizes[0]
    before = (
        x.new_zeros(shape, dtype=torch.promote_types(x.dtype, torch.float32)) if state.tensor is None else state.tensor
    )
    if before.shape != shape:
        raise ValueError(f"the state is {list(before.shape)}; expected {list(shape)}")
    y, after = layer({**args, "initial_state": before, "lengths": as_lengths(lengths, x)})
    state.tensor = after if state.tensor is None else state.tensor.copy_(after)
    return y


def hyena_mixer(
    value: Tensor,
    gates: Sequence[Tensor],
    *,
    long_filters: Sequence[LongFilter],
    value_filter: Affine | None = None,
    gate_filters: Sequence[Affine | None] | None = None,
    form: Form = "base",
    use_cufft: bool = True,
    state: HyenaState | None = None,
    lengths: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Hyena between its projections, on streams of [batch, channels, length]. A short filter is [groups, taps].

    In the base form, y = conv(v) g[0] g[1] ..., with one long filter and centred short ones. In the causal form,
    v = conv(v g) for each gate from the last to the second, each with its own long filter, and then y = v g[0].

    With a `state`, the call goes on from the last one. Each sample then takes as many steps as `lengths` says.
    """
    check_axes("value", value, "batch, channels, length")
    gate_filters = [None] * len(gates) if gate_filters is None else gate_filters
    settings = {"form": form, "use_cufft": use_cufft, "stateful": state is not None, **options}
    layer = mixer_layer(value_filter, gate_filters, long_filters, settings)
    return run_hyena(layer, {"value": value, "gates": list(gates)}, value.shape[1], state, lengths)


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
    state: HyenaState | None = None,
    lengths: Tensor | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """`hyena_mixer` between two linear layers, on [batch, length, inputs].

    `in_proj` gives the value first in the base form, and last in the causal form.
    """
    check_axes("x", x, "batch, length, inputs")
    settings = {"form": form, "use_cufft": use_cufft, "stateful": state is not None, **options}
    layer = hyena_layer(in_proj, value_filter, gate_filters, long_filters, out_proj, settings)
    return run_hyena(layer, {"x": x}, layer.sizes[2], state, lengths)
