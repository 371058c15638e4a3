from collections.abc import Sequence

import torch
from torch import Tensor

from tileweld._trees import Fields
from tileweld.operators.common import within
from tileweld.operators.fft_conv import convolve


def modal_taps(log_poles: Tensor, residues: Tensor, count: int) -> Tensor:
    real = torch.promote_types(residues.dtype, torch.float32)
    steps = torch.arange(count, device=residues.device)
    return (residues.to(real)[..., None] * (log_poles.to(real)[..., None] * steps).exp()).sum(1)


class _Filters:
    """Applies the filters in the order in which they lie in a state, and gathers the next one."""

    def __init__(self, like: Tensor, args: Fields) -> None:
        batch, _, length = like.shape
        self.rest: Tensor | None = args.get("initial_state")
        self.parts: list[Tensor] = []
        lengths = args["lengths"] if "lengths" in args else torch.full([batch], length, device=like.device)
        self.ends = lengths.clamp(0, length).long()[:, None, None]

    def _take(self, count: int) -> Tensor | None:
        if self.rest is None:
            return None
        part, self.rest = self.rest[..., :count], self.rest[..., count:]
        return part

    def taps(self, x: Tensor, taps: Tensor, skip: Tensor | None, lead: int = 0) -> Tensor:
        count = taps.shape[1] - 1
        past = self._take(count)
        if past is None:
            return convolve(x, taps, skip, lead)
        if lead > 0:
            raise ValueError(
                f"there is a state, but the base form's short filter of {count + 1} taps reads later steps"
            )
        joined = torch.cat([past.flip(2), within(self.ends.flatten(), x).to(past.dtype)], 2)
        newest_first = self.ends + torch.arange(count, device=x.device).flip(0)
        self.parts.append(joined.gather(2, newest_first.expand_as(past)))
        return convolve(joined, taps, skip)[..., count:].to(x.dtype)

    def short(self, x: Tensor, weights: Fields, form: str) -> Tensor:
        if "weight" not in weights:
            return x
        groups, taps = weights["weight"].shape
        y = self.taps(x, weights["weight"].flip(1), None, 0 if form == "causal" else taps - 1 - taps // 2)
        return (
            y + weights["bias"].repeat_interleave(x.shape[1] // groups)[:, None].to(x.dtype) if "bias" in weights else y
        )

    def long(self, x: Tensor, weights: Fields) -> Tensor:
        if isinstance(weights["taps"], Tensor):
            return self.taps(x, weights["taps"], weights.get("skip"))
        modes = weights["taps"]["log_poles"], weights["taps"]["residues"]
        past = self._take(modes[0].shape[1])
        x = x if past is None else within(self.ends.flatten(), x)
        y = convolve(x, modal_taps(*modes, max(x.shape[2], 1)), weights.get("skip"))
        if past is None:
            return y
        log_poles, residues = (each.to(past.dtype).repeat_interleave(x.shape[1] // len(each), 0) for each in modes)
        steps = torch.arange(1, x.shape[2] + 1, device=x.device)
        ages = (self.ends - steps).clamp(0)[:, None]
        added = (x[:, :, None] * (log_poles[..., None] * ages).exp()).sum(3)
        self.parts.append(past * (log_poles * self.ends).exp() + added)
        return y + torch.einsum("bcm,cmt->bct", past * residues, (log_poles[..., None] * steps).exp()).to(x.dtype)


def mix(value: Tensor, gates: Sequence[Tensor], weights: Fields, form: str, args: Fields) -> list[Tensor]:
    """y, and the final state if there is an initial one."""
    filters = _Filters(value, args)
    v = filters.short(value, weights["value_filter"], form)
    gates = [filters.short(x, own, form) for x, own in zip(gates, weights["gate_filters"], strict=True)]
    if form == "causal":
        for gate, own in zip(gates[:0:-1], weights["long_filters"], strict=True):
            v = filters.long(v * gate, own)
        gates = gates[:1]
    else:
        (own,) = weights["long_filters"]
        v = filters.long(v, own)
    for gate in gates:
        v = v * gate
    return [v] if filters.rest is None else [within(args.get("lengths"), v), torch.cat(filters.parts, 2)]
