from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Allocate, Operator
from tileweld._trees import Fields, Tree
from tileweld.operators.common import Activation, Affine, activation, affine, check_axes
from tileweld.plain import ode as plain

Kernel = Literal["automatic", "throughput", "block", "cluster", "wide", "streaming", "spread", "general"]
Column = Literal["state", "time", "conditioning"]

_MOST_EXACT = 16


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


class Adaptive(NamedTuple):
    """Dormand-Prince steps, sized for each sample. One that needs more than `max_steps` gives NaN."""

    rtol: float = 1e-5
    atol: float = 1e-6
    max_steps: int = 1000


class FlowLayer(NamedTuple):
    """norm(activation(linear(h)) + time_bias(the time's features) + h), with those parts that it has."""

    linear: Affine
    time_bias: Affine | None = None
    skip: bool = False
    norm: Affine | None = None


class FlowInputs(NamedTuple):
    """What a network makes of the time. None of these gets a gradient."""

    time_frequencies: Tensor | None = None
    """The time's features 2 i and 2 i + 1 are the sine and the cosine of t times entry i."""
    input_shift: Tensor | None = None
    """[2, state]. The network reads (x - shift(t)) / sqrt(variance(t)), and row k has the coefficients of t^k."""
    input_variance: Tensor | None = None
    """[3, state]."""


def _divergence(args: Fields, allocate: Allocate) -> Fields:
    return {"divergence": allocate(args["x"], args["x"].shape[:1])} if "divergence" in args else {}


class _Solve(Operator):
    name = "ode"
    activations = ()
    differentiable = ("x", "conditioning", "y", "trajectory")
    options = ("activation", "columns", "kernel", "epsilon")
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        x = args["x"]
        made = {"y": allocate(x, x.shape)}
        if "trajectory_steps" in args:
            made["trajectory"] = allocate(x, (len(args["trajectory_steps"]), *x.shape))
        made |= _divergence(args, allocate)
        if "adaptive" in args:
            made |= {
                "step_counts": allocate(x, x.shape[:1], torch.int32),
                "arrived": allocate(x, x.shape[:1], torch.bool),
            }
        return made

    def prepare(self, args: Fields) -> Fields:
        return args | {"times": args["times"].tolist()} if isinstance(args.get("times"), Tensor) else args

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        return plain.solve(weights, options, args)


class _Field(Operator):
    name = "ode_field"
    activations = ()
    differentiable = ("x", "conditioning", "y")
    options = _Solve.options
    tf32_switch = "matmul"

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        return {"y": allocate(args["x"], (args["x"].shape[0], sizes[0]))} | _divergence(args, allocate)

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return args["time_features"] is not None and bool(args["time_features"].shape[0] != 1)

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        t = args["times" if "times" in args else "t"]
        y = plain.field(args["x"], t, args.get("time_features"), weights, options, args)
        return [y[:, :-1], y[:, -1]] if "divergence" in args else [y]


SOLVE = _Solve()
FIELD = _Field()


def _layer_fields(given: Affine | FlowLayer) -> Fields:
    if not isinstance(given, FlowLayer):
        return {"linear": affine(given)}
    parts = {name: affine(part) for name, part in (("time_bias", given.time_bias), ("norm", given.norm)) if part}
    return {"linear": affine(given.linear), "skip": given.skip or None, **parts}


def network_layer(
    operator: Operator,
    layers: Sequence[Affine | FlowLayer],
    function: Activation,
    widths: dict[Column, int],
    options: Fields,
    inputs: FlowInputs | None = None,
) -> Layer:
    """`widths` are those of the first layer's columns, in their order."""
    columns, first = {}, 0
    for name, count in widths.items():
        columns[name] = {"first": first, "count": count}
        first += count
    weights = [_layer_fields(each) for each in layers]
    if len(weights) < 2:
        raise ValueError(f"the network has {len(weights)} layers; expected at least a hidden one and the output")
    if first != weights[0]["linear"]["weight"].shape[1]:
        raise ValueError(
            f"the first layer has {weights[0]['linear']['weight'].shape[1]} inputs, but the columns are {widths}"
        )
    fixed = {name: each for name, each in zip(FlowInputs._fields, inputs or (), strict=False) if each is not None}
    for part, each in fixed.items():
        if each.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{operator.name} has no gradient for {part}; detach it")
    settings = {"activation": activation(function), "columns": columns, **options}
    sizes = weights[-1]["linear"]["weight"].shape[0], bool(fixed), any("time_bias" in each for each in weights)
    return Layer(operator, {"layers": weights, **fixed}, settings, sizes)


def _run(layer: Layer, x: Tensor, args: Fields, tensors: dict[str, Tensor | None]) -> list[Tensor]:
    """The network has its weights' type, and the state and `tensors` at least float32."""
    check_axes("x", x, "batch, state")
    if args.get("divergence") and tensors["noise"] is None and x.shape[1] > _MOST_EXACT:
        raise ValueError(f"noise is missing; a divergence needs it above a state of {_MOST_EXACT}")
    dtype = layer.weights[0].dtype
    real = torch.float64 if dtype == torch.float64 else torch.float32
    cast = {name: None if each is None else each.to(real) for name, each in tensors.items()}
    results = layer({"x": x if x.dtype == real else x.to(real), **args, **cast}, dtype)
    return results if x.dtype == real else [each.to(x.dtype) if each.dtype == real else each for each in results]


def run_solve(
    layer: Layer, x: Tensor, method: str | Tableau | Adaptive, args: Fields, **tensors: Tensor | None
) -> list[Tensor]:
    if isinstance(method, Adaptive):
        limits = {"rtol": method.rtol, "atol": method.atol, "max_steps": method.max_steps}
        return _run(layer, x, {**args, "adaptive": limits}, tensors)
    if isinstance(method, str) and method not in METHODS:
        raise ValueError(f"method is {method}; expected a Tableau, an Adaptive or one of {', '.join(METHODS)}")
    a, b, c = METHODS[method] if isinstance(method, str) else method
    return _run(layer, x, {"method": {"a": a, "b": b, "c": c}, **args}, tensors)


def run_field(
    layer: Layer,
    x: Tensor,
    t: float | Tensor,
    conditioning: Tensor | None,
    divergence: bool = False,
    noise: Tensor | None = None,
) -> list[Tensor]:
    _, has_inputs, has_time_biases = layer.sizes
    args: Fields = {"t": 0.0 if isinstance(t, Tensor) else t, "divergence": divergence or None}
    tensors = {"time_features": None, "conditioning": conditioning, "noise": noise}
    if isinstance(t, Tensor) and (has_inputs or has_time_biases or layer.options["columns"]["time"]["count"]):
        if t.dim() == 2 and has_inputs:
            raise ValueError("t has 2 axes; expected the times themselves, for the inputs' sake")
        if t.dim() < 2 and (has_inputs or divergence):
            tensors["times"] = t.to(x.device).reshape(-1).expand(len(x))
        else:
            tensors["time_features"] = t.to(x.device) if t.dim() == 2 else t.to(x.device).reshape(-1, 1)
    return _run(layer, x, args, tensors)


def _widths(
    order: Sequence[Column], x: Tensor, features: object, inputs: FlowInputs | None, conditioning: Tensor | None
) -> dict[Column, int]:
    sinusoids = 2 * len(inputs.time_frequencies) if inputs and inputs.time_frequencies is not None else 0
    given: dict[Column, int] = {
        "state": x.shape[-1],
        "time": sinusoids or (features.shape[-1] if isinstance(features, Tensor) and features.dim() == 2 else 1),
        "conditioning": 0 if conditioning is None else conditioning.shape[-1],
    }
    if "state" not in order or (conditioning is not None and "conditioning" not in order):
        raise ValueError(f"columns is {order}; expected the state, and the conditioning if there is any")
    absent = {name: 0 for name in given if name not in order}
    return {**{name: given[name] for name in order}, **absent}


def ode(
    x: Tensor,
    layers: Sequence[Affine | FlowLayer],
    times: int | Sequence[float] | Tensor = 1,
    *,
    t0: float = 0.0,
    t1: float = 1.0,
    method: str | Tableau | Adaptive = "centred_euler",
    activation: Activation = "silu",
    columns: Sequence[Column] = ("state", "time", "conditioning"),
    inputs: FlowInputs | None = None,
    epsilon: float = 1e-5,
    time_features: Tensor | None = None,
    conditioning: Tensor | None = None,
    clamp: tuple[float | None, float | None] = (None, None),
    trajectory_steps: Sequence[int] | None = None,
    divergence: bool = False,
    noise: Tensor | None = None,
    kernel: Kernel = "automatic",
    **options: Unpack[Options],
) -> tuple[Any, ...]:
    """Carries x, [batch, state], along dx/dt = mlp(x, t, conditioning). Returns the end, and the trajectory or None.

    `times` is a number of equal steps from `t0` to `t1`, or a grid. `columns` is the order in which the first layer
    reads its inputs; leave "time" out if it reads none. `time_features`, [steps * stages, width], takes the time's
    place. `conditioning` is [batch or 1, width]. `clamp` bounds the end, and the trajectory has the state after each of
    `trajectory_steps`.

    With `divergence`, it also returns that one's integral along each path, or with `noise` Hutchinson's estimate of it.
    An `Adaptive` method lands on each of `times`, and last returns each sample's step count and whether it arrived.
    """
    widths = _widths(columns, x, time_features, inputs, conditioning)
    layer = network_layer(SOLVE, layers, activation, widths, {"kernel": kernel, "epsilon": epsilon, **options}, inputs)
    if isinstance(times, int) and isinstance(method, Adaptive):
        times = [t0 + (t1 - t0) * step / times for step in range(times)] + [t1 if times else t0]
    grid = {"steps": times, "t0": t0, "t1": t1} if isinstance(times, int) else {"times": times}
    ends = {"clamp_low": clamp[0], "clamp_high": clamp[1], "trajectory_steps": trajectory_steps or None}
    args = {**grid, **ends, "divergence": divergence or None}
    y, *rest = run_solve(layer, x, method, args, time_features=time_features, conditioning=conditioning, noise=noise)
    return (y, *rest) if trajectory_steps else (y, None, *rest)


def ode_field(
    x: Tensor,
    layers: Sequence[Affine | FlowLayer],
    t: float | Tensor = 0.0,
    *,
    activation: Activation = "silu",
    columns: Sequence[Column] = ("state", "time", "conditioning"),
    inputs: FlowInputs | None = None,
    epsilon: float = 1e-5,
    conditioning: Tensor | None = None,
    divergence: bool = False,
    noise: Tensor | None = None,
    kernel: Kernel = "automatic",
    **options: Unpack[Options],
) -> Any:
    """One call of the network of `ode`. `t` is one time, one for each sample, or features of [batch or 1, width].

    With `divergence`, it returns the velocity and that.
    """
    widths = _widths(columns, x, t, inputs, conditioning)
    layer = network_layer(FIELD, layers, activation, widths, {"kernel": kernel, "epsilon": epsilon, **options}, inputs)
    results = run_field(layer, x, t, conditioning, divergence, noise)
    return tuple(results) if divergence else results[0]
