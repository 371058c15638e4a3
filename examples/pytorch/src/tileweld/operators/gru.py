from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import as_lengths, check_axes

Cell = Sequence[Tensor | None]
"""w_ih and w_hh, and optionally b_ih and b_hh, as `torch.nn.GRU` holds them."""


def _sweep(x: Tensor, h: Tensor, cell: Fields, reverse: bool, options: Fields, args: Fields) -> tuple[Tensor, Tensor]:
    def gates(of: Tensor, weights: str) -> tuple[Tensor, ...]:
        first, second, new = F.linear(of, cell[f"w_{weights}"], cell.get(f"b_{weights}")).chunk(3, -1)
        return (second, first, new) if options.get("gate_order") == "zrn" else (first, second, new)

    steps = range(x.shape[0])
    if "lengths" in args:
        lives = (torch.arange(len(steps), device=x.device)[:, None] < args["lengths"])[..., None]
        x = torch.where(lives, x, 0)
    x_r, x_z, x_n = (each.unbind() for each in gates(x, "ih"))
    outputs = []
    for t in reversed(steps) if reverse else steps:
        start = torch.where(args["resets"][t, :, None], 0, h) if "resets" in args else h
        h_r, h_z, h_n = gates(start, "hh")
        r, z = (x_r[t] + h_r).sigmoid(), (x_z[t] + h_z).sigmoid()
        n = (x_n[t] + (gates(r * start, "hh")[2] if options.get("reset_before") else r * h_n)).tanh()
        h = torch.where(lives[t], n + z * (start - n), h) if "lengths" in args else n + z * (start - n)
        outputs.append(h)
    y = torch.stack(outputs[::-1] if reverse else outputs) if outputs else h.new_empty(0, *h.shape)
    return torch.where(lives, y, 0) if "lengths" in args else y, h


class _GRU(Operator):
    name = "gru"
    activations = ("x", "dropout")
    differentiable = ("x", "initial_state", "y", "final_state")
    options = ("gate_order", "reset_before")
    tf32_switch = "rnn"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        rows, directions, hidden = sizes
        x = args["x"]
        steps, batch, _ = x.shape
        return {
            "y": allocate(x, (steps, batch, directions * hidden)),
            "final_state": allocate(x, (rows, batch, hidden)),
        }

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return args["dropout"] is not None

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        x = args["x"]
        states: list[Tensor] = []
        for i, layer in enumerate(weights):
            outputs = []
            for direction, cell in layer.items():
                zeros = x.new_zeros(x.shape[1], cell["w_hh"].shape[1])
                h = args["initial_state"][len(states)].to(x.dtype) if "initial_state" in args else zeros
                y, h = _sweep(x, h, cell, direction == "reverse", options, args)
                outputs.append(y)
                states.append(h)
            x = torch.cat(outputs, 2)
            if "dropout" in args and i + 1 < len(weights):
                x = x * args["dropout"][i]
        return [x, torch.stack(states)]


_OPERATOR = _GRU()


def gru_layer(layers: Sequence[tuple[Cell | None, Cell | None]], options: Fields) -> Layer:
    names = ("w_ih", "w_hh", "b_ih", "b_hh")
    weights = [
        {
            way: dict(zip(names, cell, strict=False))
            for way, cell in zip(("forward", "reverse"), pair, strict=True)
            if cell
        }
        for pair in layers
    ]
    if not weights or not all(weights):
        raise ValueError("expected at least one layer, each with at least one direction")
    hidden = next(iter(weights[0].values()))["w_hh"].shape[-1]  # type: ignore[union-attr]
    return Layer(_OPERATOR, weights, options, [sum(len(each) for each in weights), len(weights[-1]), hidden])


def run_gru(
    layer: Layer,
    x: Tensor,
    initial_state: Tensor | None,
    lengths: Tensor | None,
    dropout: Sequence[Tensor] | None,
    resets: Tensor | None,
) -> tuple[Tensor, Tensor]:
    check_axes("x", x, "steps, batch, inputs")
    if initial_state is not None and initial_state.shape != (layer.sizes[0], x.shape[1], layer.sizes[2]):
        expected = [layer.sizes[0], x.shape[1], layer.sizes[2]]
        raise ValueError(f"the initial state is {list(initial_state.shape)}; expected {expected}")
    if resets is not None and resets.shape != x.shape[:2]:
        raise ValueError(f"resets is {list(resets.shape)}; expected {list(x.shape[:2])}")
    masks = {
        "dropout": list(dropout) if dropout else None,
        "resets": None if resets is None else resets.to(x.device, torch.bool),
    }
    y, state = layer({"x": x, "initial_state": initial_state, "lengths": as_lengths(lengths, x), **masks})
    return y, state


def gru(
    x: Tensor,
    layers: Sequence[tuple[Cell | None, Cell | None]],
    initial_state: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    dropout: Sequence[Tensor] | None = None,
    resets: Tensor | None = None,
    gate_order: Literal["rzn", "zrn"] = "rzn",
    reset_before: bool = False,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor]:
    """A stack of GRU layers over x, [steps, batch, inputs]. Returns the last layer's outputs and the final state.

    Each layer is its forward and its reverse cell, of which one may be None. A state is [cells, batch, hidden]. Past a
    sample's entry in `lengths`, its outputs are 0 and its state stands still. `dropout` has a mask for the outputs of
    each layer but the last. Where `resets`, [steps, batch], is true, that step starts from a state of zeros.
    """
    if gate_order not in ("rzn", "zrn"):
        raise ValueError(f"gate_order is {gate_order}; expected rzn or zrn")
    layer = gru_layer(layers, {"gate_order": gate_order, "reset_before": reset_before, **options})
    return run_gru(layer, x, initial_state, lengths, dropout, resets)
