"""HyenaDNA's operator, and the network that makes its filters."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from tileweld._layer import Layer, Options
from tileweld.nn.base import Fused, check_agreement, child_of, pair_of
from tileweld.operators.common import check_axes
from tileweld.operators.hyena import hyena_layer


class _Sine(nn.Module):
    def __init__(self, width: int, frequency: float) -> None:
        super().__init__()
        self.freq = nn.Parameter(torch.full((1, width), float(frequency)))

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.freq).sin()


def _holder(**tensors: tuple[Tensor, float]) -> Any:
    """Each tensor comes with its learning rate. At 0 it is a buffer; otherwise it carries that as HyenaDNA's do."""
    holder = nn.Module()
    for name, (tensor, rate) in tensors.items():
        setattr(holder, name, nn.Parameter(tensor) if rate else nn.Buffer(tensor))
        if rate:
            getattr(holder, name)._optim = {"lr": rate, "weight_decay": 0.0}
    return holder


class SineFilter(nn.Module):
    """Taps from features of the position, through layers with sines between them, under an exponential window."""

    def __init__(
        self,
        channels: int,
        length: int,
        width: int,
        emb_dim: int = 3,
        w: float = 1,
        num_inner_mlps: int = 2,
        lr: float = 1e-3,
        wd: float = 0.0,
        lr_pos_emb: float = 1e-5,
        modulation_lr: float = 0.0,
        fast_decay_pct: float = 0.3,
        slow_decay_pct: float = 1.5,
        target: float = 1e-2,
        modulate: bool = True,
        shift: float = 0.05,
    ) -> None:
        super().__init__()
        if emb_dim < 3 or emb_dim % 2 == 0:
            raise ValueError(f"emb_dim is {emb_dim}; expected the time and pairs of waves: an odd number from 3")
        self.modulate, self.shift = modulate, shift
        self.bias = nn.Parameter(torch.randn(channels))

        bands = emb_dim // 2
        time = torch.linspace(0, 1, length).view(1, length, 1)
        angles = torch.outer(torch.arange(length) * (-2 * math.pi / length), torch.linspace(1e-4, bands - 1, bands))[
            None
        ]
        self.pos_emb = _holder(z=(torch.cat([time, angles.cos(), angles.sin()], 2), lr_pos_emb), t=(time, 0))

        sine = _Sine(width, w)
        hidden = [part for inputs in [emb_dim] + [width] * num_inner_mlps for part in (nn.Linear(inputs, width), sine)]
        self.implicit_filter = nn.Sequential(*hidden, nn.Linear(width, channels, bias=False))
        for each in self.implicit_filter.parameters():
            each._optim = {"lr": lr, "weight_decay": wd}  # type: ignore[attr-defined]
        rates = math.log(target) * torch.linspace(1 / slow_decay_pct, 1 / fast_decay_pct, channels)
        self.modulation = _holder(deltas=(rates.view(1, 1, channels), modulation_lr))

    def filter(self, length: int) -> Tensor:
        """[1, length, channels]"""
        taps: Tensor = self.implicit_filter(self.pos_emb.z[:, :length])
        if self.modulate:
            taps = taps * ((-self.modulation.deltas.abs() * self.pos_emb.t[:, :length]).exp() + self.shift)
        return taps


class Hyena(Fused):
    """The `HyenaOperator` of HyenaDNA's standalone code. `filter_args` are those of `SineFilter`."""

    def __init__(
        self,
        d_model: int,
        l_max: int,
        order: int = 2,
        filter_order: int = 64,
        dropout: float = 0.0,
        filter_dropout: float = 0.0,
        *,
        options: Options | None = None,
        **filter_args: Any,
    ) -> None:
        super().__init__(options or {})
        if dropout != 0 or filter_dropout != 0:
            raise ValueError(
                f"dropout is {dropout} and filter_dropout {filter_dropout}; the fused operator has neither"
            )
        self.d_model, self.l_max, self.order = d_model, l_max, order
        streams = (order + 1) * d_model
        self.in_proj = nn.Linear(d_model, streams)
        self.out_proj = nn.Linear(d_model, d_model)
        self.short_filter = nn.Conv1d(streams, streams, 3, padding=2, groups=streams)
        self.filter_fn = SineFilter((order - 1) * d_model, l_max, filter_order, **filter_args)

    @classmethod
    def from_torch(cls, module: nn.Module, *, options: Options | None = None) -> "Hyena":
        """The module's own `filter_fn` goes on making the filters."""
        for name, kind in (("in_proj", nn.Linear), ("out_proj", nn.Linear), ("short_filter", nn.Conv1d)):
            child_of(module, name, kind)
        if not all(hasattr(module, name) for name in ("d_model", "l_max", "order", "filter_fn")):
            raise ValueError("it lacks one of d_model, l_max, order and filter_fn")
        if any(isinstance(each, nn.Dropout) and each.p > 0 for each in module.children()):
            raise ValueError("it has dropout between its convolutions")
        made = cls._adopt(module, options or {})
        check_agreement(module, lambda source: cls._adopt(source, {}), (2, min(made.l_max, 16), made.d_model))
        return made

    def forward(self, u: Tensor, *_: object, **unused: object) -> Tensor:
        """Of [batch, length, d_model]. Like the original, it drops steps past `l_max`, and further arguments."""
        check_axes("u", u, "batch, length, d_model")
        x = u[:, : self.l_max] if u.shape[1] > self.l_max else u
        return (self._frozen or self._layer_for(max(x.shape[1], 1), {}))({"x": x})[0]

    def _lasting_layer(self) -> Layer:
        return self._layer_for(self.l_max, {"max_length": self.l_max})

    def _layer_for(self, length: int, options: dict[str, int]) -> Layer:
        streams, filters = self.order + 1, self.order - 1
        weight, bias = pair_of(self.short_filter)
        biases = [None] * streams if bias is None else bias.chunk(streams)
        *gates, value = zip(weight[:, 0].chunk(streams), biases, strict=True)
        taps = self.filter_fn.filter(length)[0].T
        long_filters = list(zip(taps.chunk(filters), self.filter_fn.bias.chunk(filters), strict=True))
        settings = {"form": "causal", **options, **self.options}
        return hyena_layer(pair_of(self.in_proj), value, gates, long_filters, pair_of(self.out_proj), settings)
