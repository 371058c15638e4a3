from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Affine, affine, linear

Direction = Literal["outgoing", "incoming"]

WEIGHTS = ("norm_in", "proj_a", "gate_a", "proj_b", "gate_b", "norm_out", "proj_out", "gate_out")


class _Triangle(Operator):
    name = "triangle"
    activations = ("z", "residual", "dropout")
    differentiable = ("z", "out")
    options = ("direction", "gate_reads_raw", "epsilon")
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"out": allocate(args["z"], args["z"].shape)}

    def prepare(self, args: Fields) -> Fields:
        return args | {"residual": args["z"]} if args.get("residual") is True else args

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return args["dropout"] is not None

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        def norm(x: Tensor, name: str) -> Tensor:
            return F.layer_norm(
                x, x.shape[-1:], weights[name].get("weight"), weights[name].get("bias"), options["epsilon"]
            )

        x = norm(args["z"], "norm_in")
        a, b = (linear(x, weights[f"proj_{side}"]) * linear(x, weights[f"gate_{side}"]).sigmoid() for side in "ab")
        if "mask" in args:
            mask = args["mask"][..., None].to(a.dtype)
            a, b = a * mask, b * mask
        t = torch.einsum("nikh,njkh->nijh" if options["direction"] == "outgoing" else "nkih,nkjh->nijh", a, b)
        gate = linear(args["z"] if options.get("gate_reads_raw") else x, weights["gate_out"]).sigmoid()
        out = gate * linear(norm(t, "norm_out"), weights["proj_out"])
        out = out * args["dropout"] if "dropout" in args else out
        return [out + self.prepare(args)["residual"] if "residual" in args else out]


_OPERATOR = _Triangle()


def triangle_layer(weights: tuple[Affine | None, ...], options: Fields) -> Layer:
    """The weights are in the order of `WEIGHTS`."""
    if options["direction"] not in ("outgoing", "incoming"):
        raise ValueError(f"direction is {options['direction']}; expected outgoing or incoming")
    return Layer(_OPERATOR, {name: affine(pair) for name, pair in zip(WEIGHTS, weights, strict=True)}, options)


def halves(fused: Affine) -> tuple[Affine, Affine]:
    """The layers of a and of b, from one with twice their outputs."""
    weights, biases = ((None, None) if each is None else each.chunk(2) for each in fused)
    return (weights[0], biases[0]), (weights[1], biases[1])


def run_triangle(
    layer: Layer,
    z: Tensor,
    mask: Tensor | None,
    residual: Tensor | None = None,
    dropout: Tensor | None = None,
    workspace_limit: int | None = None,
) -> Tensor:
    whole = z.shape
    if len(whole) < 3:
        raise ValueError(f"z has {len(whole)} axes; expected [..., N, N, C]")

    def batched(tensor: Tensor | None, axes: int) -> Tensor | None:
        if tensor is None or (tensor is z and len(whole) == 4):
            return tensor
        shape = whole if axes == 3 else whole[:-1]
        if len(whole) == 4 and tensor.shape == shape:
            return tensor
        return tensor.expand(shape)[None].flatten(0, -axes - 1)

    # The backward pass adds the residual's gradient only where that is z.
    adds_later = residual is not None and residual is not z and torch.is_grad_enabled()
    added = True if residual is z else None if adds_later else batched(residual, 3)
    args = {"z": batched(z, 3), "mask": batched(mask, 2), "residual": added, "dropout": batched(dropout, 3)}
    out = layer({**args, "workspace_limit": workspace_limit})[0]
    out = out if len(whole) == 4 else out.view(whole)
    return out + residual.to(out.dtype) if adds_later and residual is not None else out


def triangle(
    z: Tensor,
    mask: Tensor | None = None,
    *,
    norm_in: Affine | None,
    proj_a: Affine,
    gate_a: Affine,
    proj_b: Affine,
    gate_b: Affine,
    norm_out: Affine | None,
    proj_out: Affine,
    gate_out: Affine,
    direction: Direction = "outgoing",
    gate_reads_raw: bool = False,
    epsilon: float = 1e-5,
    residual: Tensor | None = None,
    dropout: Tensor | None = None,
    workspace_limit: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """AlphaFold's triangle multiplicative update of z, [..., N, N, C], times `dropout`, plus `residual`.

    Those two broadcast to z, and `mask` to [..., N, N]. `workspace_limit`, in bytes, trades time for memory.
    """
    settings = {"direction": direction, "gate_reads_raw": gate_reads_raw, "epsilon": epsilon, **options}
    layer = triangle_layer((norm_in, proj_a, gate_a, proj_b, gate_b, norm_out, proj_out, gate_out), settings)
    return run_triangle(layer, z, mask, residual, dropout, workspace_limit)


_PRECISIONS = {"DEFAULT": None, "NONE": None, "TF32": "tf32", "TF32X3": "fp32", "IEEE": "fp32"}


def triangle_multiplicative_update(
    x: Tensor,
    direction: Direction = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: object = None,
) -> Tensor:
    """`triangle`, with cuEquivariance's arguments. The four projections' weights are required."""
    if p_in_weight is None or g_in_weight is None or p_out_weight is None or g_out_weight is None:
        raise ValueError("expected all of p_in_weight, g_in_weight, p_out_weight and g_out_weight")
    mode = "DEFAULT" if precision is None else str(getattr(precision, "name", precision)).upper()
    if mode not in _PRECISIONS:
        raise ValueError(f"precision is {precision}; expected DEFAULT, TF32, TF32x3 or IEEE")
    proj_a, proj_b = halves((p_in_weight, p_in_bias))
    gate_a, gate_b = halves((g_in_weight, g_in_bias))
    last = (norm_out_weight, norm_out_bias), (p_out_weight, p_out_bias), (g_out_weight, g_out_bias)
    weights = ((norm_in_weight, norm_in_bias), proj_a, gate_a, proj_b, gate_b, *last)
    tf32 = _PRECISIONS[mode] if x.dtype == torch.float32 else None
    return run_triangle(triangle_layer(weights, {"direction": direction, "epsilon": eps, "precision": tf32}), x, mask)
