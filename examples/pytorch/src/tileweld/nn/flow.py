import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld._operator import Operator
from tileweld.nn.activations import activation_of
from tileweld.nn.base import Fused, is_plainly, pair_of
from tileweld.operators.ode import FIELD, METHODS, SOLVE, Adaptive, Column, Tableau, network_layer, run_field, run_solve

_MOST_STEPS = 100_000
# By torchdiffeq's names.
_METHODS = {
    "euler": METHODS["euler"],
    "midpoint": METHODS["midpoint"],
    "heun2": METHODS["heun"],
    "heun3": Tableau([[], [1 / 3], [0, 2 / 3]], [0.25, 0, 0.75], [0, 1 / 3, 2 / 3]),
    "rk4": METHODS["rk4_three_eighths"],
    "centred_euler": METHODS["centred_euler"],
}


class Flow(Fused):
    """The field f(t, x) of Linear layers with one kind of activation between them, held as an nn.Sequential would.

    The first layer reads the state, which is as wide as the output; the time, unless there is no column left for it;
    and in any further columns the conditioning. With `time_first`, the time comes before the state.
    """

    def __init__(self, *layers: nn.Module, time_first: bool = False, **options: Unpack[Options]) -> None:
        vars(self).update(vars(self.from_torch(nn.Sequential(*layers), time_first=time_first, **options)))

    @classmethod
    def from_torch(cls, module: nn.Module, *, time_first: bool = False, **options: Unpack[Options]) -> "Flow":
        if not is_plainly(module, nn.Sequential):
            raise ValueError(f"it is {type(module).__name__}; expected a Flow or an nn.Sequential")
        layers: list[Any] = list(module._modules.values())
        if len(layers) < 3 or len(layers) % 2 == 0 or not all(is_plainly(each, nn.Linear) for each in layers[::2]):
            raise ValueError("expected two or more Linear layers, with an activation between each two")
        functions = {activation_of(each) for each in layers[1::2]}
        if len(functions) != 1 or not functions <= {"silu", "gelu", "gelu_tanh", "elu", "selu", "tanh", "relu"}:
            raise ValueError(f"its activations are {functions}; expected one of SiLU, GELU, ELU, SELU, Tanh and ReLU")
        state, inputs = layers[-1].out_features, layers[0].in_features
        if inputs < state:
            raise ValueError(f"it has {inputs} inputs and {state} outputs; expected a state as wide as the output")
        time = min(inputs - state, 1)
        first: dict[Column, int] = {"time": time, "state": state} if time_first else {"state": state, "time": time}
        made = cls._adopt(module, options)
        made.function, made.widths, made._frozen_field = (
            functions.pop(),
            first | {"conditioning": inputs - state - time},
            None,
        )
        return made

    function: Any
    widths: dict[Column, int]
    _frozen_field: Layer | None

    def forward(self, t: float | Tensor, x: Tensor, conditioning: Tensor | None = None) -> Tensor:
        """`x` is [..., state], `t` one time or one for each sample, and `conditioning` [batch or 1, width]."""
        layer = self._frozen_field if self._frozen and self._frozen_field else self._layer_of(FIELD)
        if x.dim() == 2:
            return run_field(layer, x, t, conditioning)[0]
        times = t.flatten() if isinstance(t, Tensor) else t
        return run_field(layer, x.reshape(-1, x.shape[-1]), times, conditioning)[0].view(x.shape)

    def _layer(self) -> Layer:
        return self._layer_of(SOLVE)

    def _pack(self) -> None:
        super()._pack()
        field = self._layer_of(FIELD)
        field.freeze(field.weights[0].dtype, self._frozen_field)
        self._frozen_field = field

    def _layer_of(self, operator: Operator) -> Layer:
        layers = [pair_of(each) for each in list(self._modules.values())[::2]]
        return network_layer(operator, layers, self.function, self.widths, {**self.options})


def odeint(
    func: nn.Module,
    y0: Tensor,
    t: Tensor | Sequence[float],
    *,
    rtol: float = 1e-7,
    atol: float = 1e-9,
    method: str | Tableau | None = None,
    options: Mapping[str, Any] | None = None,
    conditioning: Tensor | None = None,
) -> Tensor:
    """torchdiffeq's `odeint` for a `Flow` or its Sequential: the state at each of `t`.

    The default, `dopri5`, sizes each sample's steps by itself and has no backward pass. A sample that needs more than
    `options["max_num_steps"]` gives NaN. The fixed-grid methods have no use for `rtol` and `atol`, and `options` may
    give them a `step_size`.
    """
    solver: Tableau | Adaptive
    if method is None or method == "dopri5":
        solver, known = Adaptive(rtol, atol, (options or {}).get("max_num_steps", _MOST_STEPS)), "max_num_steps"
    elif isinstance(method, Tableau) or method in _METHODS:
        solver, known = method if isinstance(method, Tableau) else _METHODS[method], "step_size"
    else:
        raise ValueError(f"method is {method}; expected a Tableau or one of dopri5, {', '.join(_METHODS)}")
    if options and any(name != known for name in options):
        raise ValueError(f"options has {', '.join(options)}; expected at most {known}")
    flow = func if isinstance(func, Flow) else Flow.from_torch(func)

    layer = flow._frozen or flow._layer()
    x = y0 if y0.dim() == 2 else y0.reshape(-1, y0.shape[-1])

    def states(times: Tensor | Sequence[float], steps: list[int]) -> Tensor:
        trajectory = run_solve(
            layer, x, solver, {"times": times, "trajectory_steps": steps}, conditioning=conditioning
        )[1]
        return trajectory if y0.dim() == 2 else trajectory.view(len(steps), *y0.shape)

    if not options or options.get("step_size") is None:
        return states(t, list(range(len(t))))
    if isinstance(t, Tensor) and t.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("ode has no gradient for times; detach it")
    times, size = t.tolist() if isinstance(t, Tensor) else list(t), options["step_size"]
    if count := _equal_steps(times, size):  # which the kernels take without a list, and faster
        end = run_solve(layer, x, solver, {"steps": count, "t0": times[0], "t1": times[1]}, conditioning=conditioning)[
            0
        ]
        return torch.stack((y0, end if y0.dim() == 2 else end.view(y0.shape)))
    grid, places = _steps_for(times, size)
    steps = sorted({step + i for step, part in places for i in range(2 if part else 1)})
    found = states(grid, steps)
    if len(steps) == len(places) and not any(part for _, part in places):
        return found
    at = dict(zip(steps, found.unbind(), strict=True))
    return torch.stack([at[step].lerp(at[step + 1], part) if part else at[step] for step, part in places])


def _equal_steps(times: list[float], size: float) -> int:
    """How many steps of `size` lead from the first of two times to the second, or 0 if no whole number does."""
    count = abs(times[1] - times[0]) / size if len(times) == 2 and size > 0 else 0.0
    return round(count) if abs(count - round(count)) <= 1e-9 * count else 0


def _steps_for(times: list[float], size: float) -> tuple[list[float], list[tuple[int, float]]]:
    """A grid of steps of `size`, with a shorter last one, and each time as a step and a part of the next."""
    way = math.copysign(1, times[-1] - times[0])
    distances = [(time - times[0]) * way for time in times]
    if not size > 0 or distances != sorted(distances):
        raise ValueError(f"step_size is {size}; expected a positive one, and times that run one way")
    marks = [size * k for k in range(math.ceil(distances[-1] / size))] + distances[-1:]
    places = []
    for distance in distances:
        step = bisect.bisect_right(marks, distance) - 1
        places.append(
            (step, 0.0 if marks[step] == distance else (distance - marks[step]) / (marks[step + 1] - marks[step]))
        )
    return [times[0] + way * mark for mark in marks], places
