from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Activation, Affine, activate, activation, affine, check_axes, linear

Kernel = Literal["automatic", "throughput", "block", "cluster", "wide", "streaming", "spread"]
Column = Literal["state", "time", "conditioning"]


class Tableau(NamedTuple):
    """An explicit Runge-Kutta method. What a short row of `a` leaves out is zero."""

    a: Sequence[Sequence[float]]
    b: Sequence[float]
    c: Sequence[float]


METHODS = {
    "centred_euler": Tableau([[]], [1], [0.5]),
    "euler": Tableau([[]], [1], [0]),
    "midpoint": Tableau([[], [0.5]], [0, 1], [0, 0.5]),
    "heun": Tableau([[], [1]], [0.5, 0.5], [0, 1]),
    "rk4": Tableau([[], [0.5], [0, 0.5], [0, 0, 1]], [1 / 6, 1 / 3, 1 / 3, 1 / 6], [0, 0.5, 0.5, 1]),
    "rk4_three_eighths": Tableau(
        [[], [1 / 3], [-1 / 3, 1], [1, -1, 1]], [1 / 8, 3 / 8, 3 / 8, 1 / 8], [0, 1 / 3, 2 / 3, 1]
    ),
}


def _network(x: Tensor, time: Tensor, weights: Fields, options: Fields, args: Fields) -> Tensor:
    """`time` has the time columns, for all samples or for each."""
    parts = {"state": x, "time": time, "conditioning": args.get("conditioning")}
    columns = [parts[name].expand(x.shape[0], -1) for name, own in options["columns"].items() if own["count"]]  # type: ignore[union-attr]
    *hidden, last = (layer["linear"] for layer in weights["layers"])
    h = torch.cat(columns, 1).to(last["weight"].dtype)
    for layer in hidden:
        h = activate(linear(h, layer), options["activation"])
    return linear(h, last).to(x.dtype)


class _Solve(Operator):
    name = "ode"
    activations = ()
    differentiable = ("x", "conditioning", "y", "trajectory")
    options = ("activation", "columns", "kernel")
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        x = args["x"]
        y = {"y": allocate(x, x.shape)}
        return (
            y | {"trajectory": allocate(x, (len(args["trajectory_steps"]), *x.shape))}
            if "trajectory_steps" in args
            else y
        )

    def prepare(self, args: Fields) -> Fields:
        return args | {"times": args["times"].tolist()} if isinstance(args.get("times"), Tensor) else args

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        x, method = args["x"], args["method"]
        if "times" in args:
            times = args["times"].to(x).unbind() if isinstance(args["times"], Tensor) else args["times"]
        else:
            times = [
                args["t0"] + (args["t1"] - args["t0"]) * k / max(args["steps"], 1) for k in range(args["steps"] + 1)
            ]
        states = [x]
        for step in range(len(times) - 1):
            dt = times[step + 1] - times[step]
            slopes: list[Tensor] = []
            for row, offset in zip(method["a"], method["c"], strict=True):
                if "time_features" in args:
                    time = args["time_features"][step * len(method["b"]) + len(slopes)][None]
                else:
                    time = x.new_zeros(1, 1) + (times[step] + offset * dt)
                moved = x + dt * sum(a * k for a, k in zip(row, slopes, strict=False))
                slopes.append(_network(moved, time, weights, options, args))
            x = x + dt * sum(b * k for b, k in zip(method["b"], slopes, strict=True))
            states.append(x)
        y = x.clamp(args.get("clamp_low", -torch.inf), args.get("clamp_high", torch.inf))
        return [y, torch.stack([states[k] for k in args["trajectory_steps"]])] if "trajectory_steps" in args else [y]


class _Field(Operator):
    name = "ode_field"
    activations = ()
    differentiable = ("x", "conditioning", "y")
    options = _Solve.options
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["x"], (args["x"].shape[0], sizes[0]))}

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return args["time_features"] is not None and bool(args["time_features"].shape[0] != 1)

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        time = args["time_features"] if "time_features" in args else args["x"].new_full((1, 1), args["t"])
        return [_network(args["x"], time, weights, options, args)]


SOLVE = _Solve()
FIELD = _Field()


def network_layer(
    operator: Operator, layers: Sequence[Affine], function: Activation, widths: dict[Column, int], options: Fields
) -> Layer:
    """`widths` are those of the first layer's columns, in their order."""
    columns, first = {}, 0
    for name, count in widths.items():
        columns[name] = {"first": first, "count": count}
        first += count
    weights = [{"linear": affine(each)} for each in layers]
    if len(weights) < 2:
        raise ValueError(f"the network has {len(weights)} layers; expected at least a hidden one and the output")
    if first != weights[0]["linear"]["weight"].shape[1]:
        raise ValueError(
            f"the first layer has {weights[0]['linear']['weight'].shape[1]} inputs, but the columns are {widths}"
        )
    settings = {"activation": activation(function), "columns": columns, **options}
    return Layer(operator, {"layers": weights}, settings, [weights[-1]["linear"]["weight"].shape[0]])


def _run(layer: Layer, x: Tensor, args: Fields) -> list[Tensor]:
    """The network has its weights' type, and the state at least float32."""
    check_axes("x", x, "batch, state")
    dtype = layer.weights[0].dtype
    real = torch.float64 if dtype == torch.float64 else torch.float32
    cast = {name: args[name].to(real) for name in ("time_features", "conditioning") if args[name] is not None}
    results = layer({"x": x if x.dtype == real else x.to(real), **args, **cast}, dtype)
    return results if x.dtype == real else [each.to(x.dtype) for each in results]


def run_solve(
    layer: Layer,
    x: Tensor,
    method: str | Tableau,
    grid: Fields,
    time_features: Tensor | None = None,
    conditioning: Tensor | None = None,
) -> list[Tensor]:
    if isinstance(method, str) and method not in METHODS:
        raise ValueError(f"method is {method}; expected a Tableau or one of {', '.join(METHODS)}")
    a, b, c = METHODS[method] if isinstance(method, str) else method
    args = {"method": {"a": a, "b": b, "c": c}, **grid, "time_features": time_features, "conditioning": conditioning}
    return _run(layer, x, args)


def _time_features(t: float | Tensor, x: Tensor) -> Tensor | None:
    if not isinstance(t, Tensor):
        return None
    return t.to(x.device) if t.dim() == 2 else t.to(x.device).reshape(-1, 1)


def run_field(layer: Layer, x: Tensor, t: float | Tensor, conditioning: Tensor | None) -> Tensor:
    features = _time_features(t, x) if layer.options["columns"]["time"]["count"] else None
    scalar = None if features is not None else 0.0 if isinstance(t, Tensor) else t
    return _run(layer, x, {"t": scalar, "time_features": features, "conditioning": conditioning})[0]


def _widths(
    order: Sequence[Column], x: Tensor, features: Tensor | None, conditioning: Tensor | None
) -> dict[Column, int]:
    given: dict[Column, int] = {
        "state": x.shape[-1],
        "time": 1 if features is None else features.shape[-1],
        "conditioning": 0 if conditioning is None else conditioning.shape[-1],
    }
    if "state" not in order or (conditioning is not None and "conditioning" not in order):
        raise ValueError(f"columns is {order}; expected the state, and the conditioning if there is any")
    absent = {name: 0 for name in given if name not in order}
    return {**{name: given[name] for name in order}, **absent}


def ode(
    x: Tensor,
    layers: Sequence[Affine],
    times: int | Sequence[float] | Tensor,
    *,
    t0: float = 0.0,
    t1: float = 1.0,
    method: str | Tableau = "centred_euler",
    activation: Activation = "silu",
    columns: Sequence[Column] = ("state", "time", "conditioning"),
    time_features: Tensor | None = None,
    conditioning: Tensor | None = None,
    clamp: tuple[float | None, float | None] = (None, None),
    trajectory_steps: Sequence[int] | None = None,
    kernel: Kernel = "automatic",
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor | None]:
    """Carries x, [batch, state], along dx/dt = mlp(x, t, conditioning). Returns the end, and any trajectory.

    `times` is a number of equal steps from `t0` to `t1`, or a grid. `columns` is the order in which the first layer
    reads its inputs; leave "time" out if it reads none. `time_features`, [steps * stages, width], takes the time's
    place. `conditioning` is [batch or 1, width]. `clamp` bounds the end, and the trajectory has the state after each of
    `trajectory_steps`.
    """
    widths = _widths(columns, x, time_features, conditioning)
    layer = network_layer(SOLVE, layers, activation, widths, {"kernel": kernel, **options})
    grid = {"steps": times, "t0": t0, "t1": t1} if isinstance(times, int) else {"times": times}
    ends = {"clamp_low": clamp[0], "clamp_high": clamp[1], "trajectory_steps": trajectory_steps or None}
    y, *trajectory = run_solve(layer, x, method, {**grid, **ends}, time_features, conditioning)
    return y, trajectory[0] if trajectory else None


def ode_field(
    x: Tensor,
    layers: Sequence[Affine],
    t: float | Tensor = 0.0,
    *,
    activation: Activation = "silu",
    columns: Sequence[Column] = ("state", "time", "conditioning"),
    conditioning: Tensor | None = None,
    kernel: Kernel = "automatic",
    **options: Unpack[Options],
) -> Tensor:
    """One call of the network of `ode`. `t` is one time, one for each sample, or features of [batch or 1, width]."""
    widths = _widths(columns, x, _time_features(t, x), conditioning)
    return run_field(
        network_layer(FIELD, layers, activation, widths, {"kernel": kernel, **options}), x, t, conditioning
    )
