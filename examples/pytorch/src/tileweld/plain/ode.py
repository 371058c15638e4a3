import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tileweld._trees import Fields
from tileweld.operators.common import activate, linear

_DOPRI5_ROWS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_DOPRI5_FOURTH_ORDER = (1951 / 21600, 0, 22642 / 50085, 451 / 720, -12231 / 42400, 649 / 6300, 1 / 60)
_DOPRI5_ERROR = [a - b for a, b in zip((*_DOPRI5_ROWS[-1], 0), _DOPRI5_FOURTH_ORDER, strict=True)]


def _combined(weights: Sequence[float], slopes: Sequence[Tensor]) -> Any:
    return sum(weight * slope for weight, slope in zip(weights, slopes, strict=False))


def _network(x: Tensor, t: Tensor, features: Tensor, weights: Fields, options: Fields, args: Fields) -> Tensor:
    def polynomial(name: str) -> Tensor:
        return t.pow(torch.arange(len(weights[name]), device=t.device)).matmul(weights[name].to(t.dtype))

    state = x - polynomial("input_shift") if "input_shift" in weights else x
    state = state * polynomial("input_variance").rsqrt() if "input_variance" in weights else state
    parts = {"state": state, "time": features, "conditioning": args.get("conditioning")}
    columns = [parts[name].expand(x.shape[0], -1) for name, own in options["columns"].items() if own["count"]]  # type: ignore[union-attr]
    *hidden, last = weights["layers"]
    h = torch.cat(columns, 1).to(last["linear"]["weight"].dtype)
    for layer in hidden:
        y = activate(linear(h, layer["linear"]), options["activation"])
        y = y + linear(features.to(h.dtype), layer["time_bias"]) if "time_bias" in layer else y
        h = y + h if "skip" in layer else y
        if "norm" in layer:
            h = F.layer_norm(h, h.shape[1:], **layer["norm"], eps=options["epsilon"])
    return linear(h, last["linear"]).to(x.dtype)


def field(
    x: Tensor, time: float | Tensor, features: Tensor | None, weights: Fields, options: Fields, args: Fields
) -> Tensor:
    """The velocity, and in one more column any divergence."""
    t = (x.new_zeros(1) + time).to(x.dtype).reshape(-1, 1)
    if "time_frequencies" in weights:
        angles = t * weights["time_frequencies"]
        features = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)

    def velocity(point: Tensor) -> Tensor:
        return _network(point, t, t if features is None else features, weights, options, args)

    if "divergence" not in args:
        return velocity(x)
    directions = [args["noise"]] if "noise" in args else torch.eye(x.shape[1]).to(x)[:, None].expand(-1, *x.shape)
    y, pull_back, *_ = torch.func.vjp(velocity, x)
    return torch.cat([y, torch.stack([(pull_back(e)[0] * e).sum(1, True) for e in directions]).sum(0)], 1)


def _adaptive(
    f: Callable[[Tensor, Tensor], Tensor], z: Tensor, width: int, times: list[float], limits: Fields
) -> tuple[list[Tensor], Tensor, Tensor]:
    """The states at `times`, and each sample's steps and whether it arrived. Per-sample numbers are columns."""

    def norm(change: Tensor, after: Tensor) -> Tensor:
        scaled = change / (limits["atol"] + limits["rtol"] * torch.maximum(z.abs(), after.abs()))
        return torch.maximum(
            scaled[:, :width].square().mean(1, True).sqrt(), scaled[:, width:].abs().sum(1, True)
        ).double()

    t = z.new_full((len(z), 1), times[0], dtype=torch.float64)
    steps, arrived = torch.zeros_like(t, dtype=torch.int32), torch.ones_like(t, dtype=torch.bool)
    slope = f(z, t)
    extent, speed = norm(z, z), norm(slope, z)
    probe = torch.where(torch.minimum(extent, speed) < 1e-5, 1e-6, 0.01 * extent / speed)
    dt = probe * math.copysign(1, next((each - times[0] for each in times if each != times[0]), 1))
    steepest = torch.maximum(speed, norm(f(z + dt.to(z.dtype) * slope, t + dt) - slope, z) / probe)
    size = torch.minimum(
        100 * probe, torch.where(steepest <= 1e-15, (1e-3 * probe).clamp(1e-6), (0.01 / steepest) ** 0.2)
    )
    states = [z]
    for end in times[1:]:
        while not z.is_meta:
            arrived &= (t == end) | ((steps < limits["max_steps"]) & (t + size > t))
            live = arrived & (t != end)
            if not live.any():
                break
            lands = size >= (end - t).abs()
            dt = torch.where(lands, end - t, size.copysign(end - t))
            slopes = [slope]
            for row in _DOPRI5_ROWS:
                after = z + dt.to(z.dtype) * _combined(row, slopes)
                slopes.append(f(after, t + sum(row) * dt))
            error = norm(dt.to(z.dtype) * _combined(_DOPRI5_ERROR, slopes), after).detach().nan_to_num(math.inf)
            taken = live & (error <= 1)
            proposal = dt.abs() * (0.9 * error**-0.2).maximum(torch.where(error < 1, 1, 0.2)).clamp(max=10)
            size = torch.where(live, torch.where(taken & lands, proposal.maximum(size), proposal), size).detach()
            t = torch.where(taken, torch.where(lands, end, t + dt), t)
            z, slope, steps = after.where(taken, z), slopes[-1].where(taken, slope), steps + live
        states.append(z.where(arrived, torch.nan))
    return states, steps[:, 0], arrived[:, 0]


def solve(weights: Fields, options: Fields, args: Fields) -> list[Tensor]:
    x, width = args["x"], args["x"].shape[1]
    times = args.get("times")
    if times is None:
        count = args["steps"]
        times = [args["t0"] + (args["t1"] - args["t0"]) * k / max(count, 1) for k in range(count + 1)]
    features = iter(args["time_features"][:, None] if "time_features" in args else ())

    def f(z: Tensor, t: float | Tensor) -> Tensor:
        return field(z[:, :width], t, next(features, None), weights, options, args)

    states = [F.pad(x, (0, 1)) if "divergence" in args else x]
    counts: list[Tensor] = []
    if "adaptive" in args:
        states, *counts = _adaptive(f, states[0], width, [float(t) for t in times], args["adaptive"])
    else:
        for t, end in pairwise(times.to(x).unbind() if isinstance(times, Tensor) else times):
            slopes: list[Tensor] = []
            for row, offset in zip(args["method"]["a"], args["method"]["c"], strict=True):
                slopes.append(f(states[-1] + (end - t) * _combined(row, slopes), t + offset * (end - t)))
            states.append(states[-1] + (end - t) * _combined(args["method"]["b"], slopes))
    results = [states[-1][:, :width].clamp(args.get("clamp_low", -torch.inf), args.get("clamp_high", torch.inf))]
    if "trajectory_steps" in args:
        results.append(torch.stack([states[k][:, :width] for k in args["trajectory_steps"]]))
    return results + ([states[-1][:, width]] if "divergence" in args else []) + counts
