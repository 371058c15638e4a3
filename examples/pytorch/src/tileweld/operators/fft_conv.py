import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import as_lengths, check_axes, is_channels_last, within

DIRECT_TAPS = 128


def convolve(w: Tensor, taps: Tensor, skip: Tensor | None, lead: int = 0) -> Tensor:
    """In at least float32. A short filter is applied directly, so that a NaN stays within its reach."""
    _, channels, length = w.shape
    real = torch.promote_types(w.dtype, torch.float32)
    x, taps = w.to(real), taps[:, : lead + length].to(real).repeat_interleave(channels // taps.shape[0], 0)
    count = taps.shape[1]
    if x.numel() == 0:
        y = x * taps.sum()
    elif count <= DIRECT_TAPS:
        y = F.conv1d(F.pad(x, (count - 1 - lead, lead)), taps.flip(1)[:, None], groups=channels)
    else:
        points = length + count
        y = torch.fft.irfft(torch.fft.rfft(x, points) * torch.fft.rfft(taps, points), points)[..., lead : lead + length]
    return (y if skip is None else y + skip[:, None] * x).to(w.dtype)


def own_length(length: int) -> Fields:
    return {"max_length": max(length, 1), "lengths": [max(length, 1)]}


class _FFTConv(Operator):
    name = "fft_conv"
    activations = ("u", "pre_gate", "post_gate")
    differentiable = (*activations, "y")
    options = ("lead", "use_cufft", "max_length")

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["u"], args["u"].shape, channels_last=is_channels_last(args["u"]))}

    def options_for(self, args: Fields) -> Fields:
        return own_length(args["u"].shape[2]) | {"channels": args["u"].shape[1]}

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        lengths = args.get("lengths")
        u, pre_gate, post_gate = (within(lengths, args[name]) if name in args else 1 for name in self.activations)
        y = convolve(u * pre_gate, weights["filter"], weights.get("skip"), options["lead"])  # type: ignore[arg-type]
        return [within(lengths, y * post_gate)]


_OPERATOR = _FFTConv()


def fft_conv_layer(taps: Tensor, skip: Tensor | None, options: Fields) -> Layer:
    check_axes("filter", taps, "groups, taps")
    return Layer(_OPERATOR, {"filter": taps, "skip": skip}, options)


def run_fft_conv(
    layer: Layer, u: Tensor, pre_gate: Tensor | None, post_gate: Tensor | None, lengths: Tensor | None
) -> Tensor:
    check_axes("u", u, "batch, channels, length")
    return layer({"u": u, "pre_gate": pre_gate, "post_gate": post_gate, "lengths": as_lengths(lengths, u)})[0]


def fft_conv(
    u: Tensor,
    filter: Tensor,
    *,
    pre_gate: Tensor | None = None,
    post_gate: Tensor | None = None,
    skip: Tensor | None = None,
    lead: int = 0,
    lengths: Tensor | None = None,
    use_cufft: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """y[t] = post_gate[t] (sum over k of filter[k] w[t + lead - k] + skip w[t]), with w = u pre_gate.

    `u` and the gates are [batch, channels, length]. `filter` is [groups, taps], and each of its rows serves
    channels / groups neighbouring channels. `skip` is [channels]. Past a sample's entry in `lengths`, y is 0.
    """
    layer = fft_conv_layer(filter, skip, {"lead": lead, "use_cufft": use_cufft, **options})
    return run_fft_conv(layer, u, pre_gate, post_gate, lengths)
