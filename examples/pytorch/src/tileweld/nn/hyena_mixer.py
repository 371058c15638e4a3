import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._trees import Fields
from tileweld.nn.base import Fused
from tileweld.operators.common import check_axes
from tileweld.operators.fft_conv import DIRECT_TAPS
from tileweld.operators.hyena import HyenaState, Modes, mixer_layer, run_hyena
from tileweld.plain.hyena import modal_taps

_STREAMS = 3
_LONGEST = 2**22
_MOST_MODES = 64
_PARAMETERS = ("short_filter_weight", "short_filter_bias", "h", "log_poles", "residues", "D")


class HyenaMixer(Fused):
    """The filters of one of Evo 2's Hyena blocks, with `groups` long filters of either `taps` or `modes`.

    It takes the projection's [batch, length, 3 channels], in which the two gates and the value take turns, and returns
    [batch, length, channels]. As in Evo 2, `h` is in conv1d's order below 128 taps, and then has no skip `D`.
    To be frozen, a mixer with over 128 taps or 64 modes needs a `max_length`, and to take a state then, `stateful`.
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
        stateful: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        groups = groups or channels
        if (taps is None) == (modes is None) or channels % groups != 0:
            raise ValueError("expected either taps or modes, and groups that divide the channels")
        self.max_length, self.stateful = max_length, stateful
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
    def from_torch(
        cls, module: nn.Module, max_length: int | None = None, stateful: bool = False, **options: Unpack[Options]
    ) -> "HyenaMixer":
        """Shares the parameters of Evo 2's `HyenaCascade`, whose call differs: it has a cache of its own."""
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
        made = cls(1, taps=1, max_length=max_length, stateful=stateful, **options).train(module.training)
        made._parameters = {name: found[name] for name in (*module._parameters, *found) if name in found}
        return made

    def forward(self, u: Tensor, state: HyenaState | None = None, lengths: Tensor | None = None) -> Tensor:
        """`state` and `lengths` are those of `functional.hyena_mixer`."""
        check_axes("u", u, "batch, length, 3 channels")
        last_gate, first_gate, value = u.mT.unflatten(1, (-1, _STREAMS)).unbind(2)
        # Modes have no backward pass, so PyTorch turns them into taps where one is needed.
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in (u, *self.parameters()))
        if self.h is None and state is None and (trains or not self._has_few_modes()):
            layer = self._layer_for(u.shape[1], {}) if trains or not self._frozen else self._frozen
        else:
            layer = self._frozen or self._layer_for(None, {"stateful": state is not None})
        return run_hyena(layer, {"value": value, "gates": [last_gate, first_gate]}, value.shape[1], state, lengths).mT

    def _has_few_modes(self) -> bool:
        return self.residues is not None and self.residues.shape[1] <= _MOST_MODES

    def _lasting_layer(self) -> Layer | None:
        is_small = self._has_few_modes() or (self.h is not None and self.h.shape[2] <= DIRECT_TAPS)
        longest = self.max_length or (_LONGEST - (DIRECT_TAPS if self.stateful else 0) if is_small else None)
        options = {
            "max_length": longest,
            "channels": self.short_filter_weight.shape[0] // _STREAMS,
            "stateful": self.stateful,
        }
        return self._layer_for(None if is_small or self.stateful else longest, options) if longest else None

    def _taps(self, count: int | None) -> Tensor | Modes:
        """Modes become `count` taps, unless that is None."""
        if self.h is not None:
            return self.h[:, 0].flip(1) if self.h.shape[2] < DIRECT_TAPS else self.h[:, 0]
        assert self.log_poles is not None and self.residues is not None
        modes = Modes(self.log_poles[..., 0], self.residues)
        return modes if count is None else modal_taps(modes.log_poles, modes.residues, max(count, 1))

    def _layer_for(self, length: int | None, options: Fields) -> Layer:
        weight, bias = self.short_filter_weight, self.short_filter_bias
        *gates, value = [(weight[i::_STREAMS, 0], None if bias is None else bias[i::_STREAMS]) for i in range(_STREAMS)]
        return mixer_layer(value, gates, [(self._taps(length), self.D)], {"form": "causal", **options, **self.options})
