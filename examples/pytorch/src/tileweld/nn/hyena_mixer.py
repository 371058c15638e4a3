import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld.nn.base import Fused
from tileweld.operators.common import check_axes
from tileweld.operators.fft_conv import DIRECT_TAPS
from tileweld.operators.hyena import mixer_layer

_STREAMS = 3
_LONGEST = 2**22
_PARAMETERS = ("short_filter_weight", "short_filter_bias", "h", "log_poles", "residues", "D")


class HyenaMixer(Fused):
    """The filters of one of Evo 2's Hyena blocks, with `groups` long filters of either `taps` or `modes`.

    It takes the projection's [batch, length, 3 channels], in which the two gates and the value take turns, and returns
    [batch, length, channels]. As in Evo 2, `h` is in conv1d's order below 128 taps, and then has no skip `D`.
    To be frozen, a mixer with modes or more than 128 taps needs a `max_length`.
    """

    short_filter_weight: Tensor
    short_filter_bias: Tensor | None
    h: Tensor | None
    D: Tensor | None
    log_poles: Tensor | None
    residues: Tensor | None

    def __init__(
        self,
        channels: int,
        groups: int | None = None,
        *,
        taps: int | None = None,
        modes: int | None = None,
        short_taps: int = 3,
        short_bias: bool = False,
        max_length: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        groups = groups or channels
        if (taps is None) == (modes is None) or channels % groups != 0:
            raise ValueError("expected either taps or modes, and groups that divide the channels")
        self.max_length = max_length
        start = {"short_filter_weight": torch.randn(_STREAMS * channels, 1, short_taps) * short_taps**-0.5}
        if short_bias:
            start["short_filter_bias"] = torch.zeros(_STREAMS * channels)
        if taps is None or taps >= DIRECT_TAPS:
            start["D"] = torch.zeros(channels)
        if taps is not None:
            start["h"] = torch.randn(groups, 1, taps) * taps**-0.5
        if modes is not None:
            start |= {"log_poles": -torch.rand(groups, modes, 1), "residues": torch.randn(groups, modes) / modes}
        for name in _PARAMETERS:
            self.register_parameter(name, nn.Parameter(start[name]) if name in start else None)

    @classmethod
    def from_torch(cls, module: nn.Module, max_length: int | None = None, **options: Unpack[Options]) -> "HyenaMixer":
        """Shares the parameters of Evo 2's `HyenaCascade`, whose call differs: it also takes and returns a cache."""
        found = {name: getattr(module, name, None) for name in _PARAMETERS}
        if found["short_filter_weight"] is None or (found["h"] is None) == (found["log_poles"] is None):
            raise ValueError("expected short_filter_weight, and either h or log_poles")
        config = getattr(module, "config", {})
        if (
            not config.get("interleave", True)
            or config.get("column_split", False)
            or config.get("hyena_flip_x1x2", False)
        ):
            raise ValueError("its config orders the streams otherwise than Evo 2's")
        made = cls(1, taps=1, max_length=max_length, **options).train(module.training)
        made._parameters = {name: found[name] for name in (*module._parameters, *found) if name in found}
        return made

    def forward(self, u: Tensor) -> Tensor:
        check_axes("u", u, "batch, length, 3 channels")
        last_gate, first_gate, value = u.mT.unflatten(1, (-1, _STREAMS)).unbind(2)
        layer = self._frozen or self._layer_for(max(u.shape[1], 1), {})
        return layer({"value": value, "gates": [last_gate, first_gate]})[0].mT

    def _lasting_layer(self) -> Layer | None:
        longest = self.max_length or (_LONGEST if self.h is not None and self.h.shape[2] <= DIRECT_TAPS else None)
        channels = self.short_filter_weight.shape[0] // _STREAMS
        return self._layer_for(longest, {"max_length": longest, "channels": channels}) if longest else None

    def _taps(self, length: int) -> Tensor:
        if self.h is not None:
            return self.h[:, 0].flip(1) if self.h.shape[2] < DIRECT_TAPS else self.h[:, 0]
        assert self.log_poles is not None and self.residues is not None
        steps = torch.arange(length, device=self.residues.device)
        real = torch.promote_types(self.residues.dtype, torch.float32)
        return (self.residues.to(real)[..., None] * (self.log_poles.to(real) * steps).exp()).sum(1)

    def _layer_for(self, length: int, options: dict[str, int]) -> Layer:
        weight, bias = self.short_filter_weight, self.short_filter_bias
        *gates, value = [(weight[i::_STREAMS, 0], None if bias is None else bias[i::_STREAMS]) for i in range(_STREAMS)]
        return mixer_layer(value, gates, [(self._taps(length), self.D)], {"form": "causal", **options, **self.options})
