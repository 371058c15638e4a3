from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld.nn.base import Fused, is_plainly
from tileweld.operators.gru import gru_layer, run_gru


class GRU(Fused):
    """`torch.nn.GRU`. It is no subclass of that, which `torch.compile` would refuse."""

    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Unpack[Options],
    ) -> None:
        stock = nn.GRU(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, device=device, dtype=dtype
        )
        vars(self).update(vars(self.from_torch(stock, **options)))

    @classmethod
    def from_torch(cls, module: nn.Module, **options: Unpack[Options]) -> "GRU":
        if not is_plainly(module, nn.GRU):
            raise ValueError(f"it is {type(module).__name__}; expected torch.nn.GRU itself")
        return cls._adopt(module, options, without=("_flat_weights", "_flat_weight_refs"))

    @property
    def all_weights(self) -> list[list[Tensor]]:
        parts = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        ways = ("", "_reverse")[: 2 if self.bidirectional else 1]
        return [[getattr(self, f"{part}_l{i}{way}") for part in parts] for i in range(self.num_layers) for way in ways]

    def reset_parameters(self) -> None:
        nn.RNNBase.reset_parameters(self)  # type: ignore[arg-type]

    def flatten_parameters(self) -> None:
        """For programs written for cuDNN. The weights may lie anywhere."""

    def extra_repr(self) -> str:
        return nn.RNNBase.extra_repr(self)  # type: ignore[arg-type]

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None, resets: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        """`resets` has the input's shape without its features. Where it is true, that step starts from zeros."""
        if isinstance(input, PackedSequence):
            if resets is not None:
                raise ValueError("resets is given; expected none with a PackedSequence")
            return self._run_packed(input, hx)
        if input.dim() == 2:
            state, resets = (None if each is None else each[:, None] for each in (hx, resets))
            y, state = self._run(input[:, None], state, None, resets)
            return y[:, 0], state[:, 0]
        if not self.batch_first:
            return self._run(input, hx, None, resets)
        y, state = self._run(input.transpose(0, 1), hx, None, None if resets is None else resets.t())
        return y.transpose(0, 1), state

    def _run(
        self, x: Tensor, hx: Tensor | None, lengths: Tensor | None, resets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        masks = None
        if self.training and self.dropout > 0:
            shape = *x.shape[:2], self.hidden_size * (2 if self.bidirectional else 1)
            masks = [F.dropout(x.new_ones(shape), self.dropout) for _ in range(self.num_layers - 1)]
        return run_gru(self._frozen or self._layer(), x, hx, lengths, masks, resets)

    def _run_packed(self, x: PackedSequence, hx: Tensor | None) -> tuple[PackedSequence, Tensor]:
        padded, lengths = pad_packed_sequence(PackedSequence(x.data, x.batch_sizes))
        if hx is not None and x.sorted_indices is not None:
            if hx.dim() != 3 or hx.shape[1] != len(lengths):
                raise ValueError(f"the initial state is {list(hx.shape)}; expected [cells, {len(lengths)}, hidden]")
            hx = hx.index_select(1, x.sorted_indices)
        y, state = self._run(padded, hx, lengths, None)
        if x.unsorted_indices is not None:
            state = state.index_select(1, x.unsorted_indices)
        return PackedSequence(pack_padded_sequence(y, lengths).data, *x[1:]), state

    def _layer(self) -> Layer:
        cells = self.all_weights
        if self.bidirectional:
            return gru_layer(list(zip(cells[::2], cells[1::2], strict=True)), {**self.options})
        return gru_layer([(cell, None) for cell in cells], {**self.options})
