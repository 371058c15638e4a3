"""Writes ode.safetensors: a small network, and what PyTorch makes of it in float64.

python ode.py ode.safetensors
"""

import sys
from collections.abc import Callable
from itertools import pairwise

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from torchdiffeq import odeint

Field = Callable[[Tensor, float], Tensor]

# Each method is written out in its textbook form, so that the library's tableaus are checked too.


def centred_euler(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    return x + h * f(x, t + h / 2)


def euler(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    return x + h * f(x, t)


def midpoint(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    return x + h * f(x + h / 2 * f(x, t), t + h / 2)


def heun(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    return x + h / 2 * (f(x, t) + f(euler(f, x, t, h), t + h))


def rk4(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    k1 = f(x, t)
    k2 = f(x + h / 2 * k1, t + h / 2)
    k3 = f(x + h / 2 * k2, t + h / 2)
    return x + h / 6 * (k1 + 2 * k2 + 2 * k3 + f(x + h * k3, t + h))


def rk4_three_eighths(f: Field, x: Tensor, t: float, h: float) -> Tensor:
    k1 = f(x, t)
    k2 = f(x + h / 3 * k1, t + h / 3)
    k3 = f(x + h * (k2 - k1 / 3), t + 2 * h / 3)
    return x + h / 8 * (k1 + 3 * k2 + 3 * k3 + f(x + h * (k1 - k2 + k3), t + h))


def adaptive_case(f: Callable[[Tensor, float, int], Tensor], x: Tensor) -> dict[str, Tensor]:
    """Each sample by itself, through torchdiffeq, whose last step is made to end on the last time."""

    def solve(sample: int) -> tuple[Tensor, float]:
        calls = 0

        def counted(t: Tensor, state: Tensor) -> Tensor:
            nonlocal calls
            calls += 1
            return f(state, float(t), sample)

        times = torch.tensor([0.9, -0.1])
        end = odeint(counted, x[sample : sample + 1], times, rtol=1e-8, atol=1e-9, options={"step_t": times[1:]})[-1]
        return end, (calls - 2) / 6

    ends, steps = zip(*map(solve, range(len(x))), strict=True)
    return {"dopri5": torch.cat(ends), "dopri5.steps": torch.tensor(steps)}


def rich_case(x: Tensor, t: float) -> dict[str, Tensor]:
    """A network with every part, and its divergences by autograd."""
    given = {"frequencies": torch.rand(2) * 9, "shift": torch.randn(2, 3), "variance": torch.rand(3, 3)}
    for name, shape in {"0": (8, 7), "0.time": (8, 4), "1": (8, 8), "1.time": (8, 4), "2": (3, 8)}.items():
        given |= {f"rich.{name}.weight": torch.randn(shape), f"rich.{name}.bias": torch.randn(shape[0])}
    given |= {f"rich.{i}.norm.{name}": torch.randn(8) for i in range(2) for name in ("weight", "bias")}

    def pair(name: str) -> tuple[Tensor, Tensor]:
        return given[f"rich.{name}.weight"], given[f"rich.{name}.bias"]

    def field(state: Tensor) -> Tensor:
        angles, powers = t * given["frequencies"], t ** torch.arange(3.0)
        features = torch.stack([angles.sin(), angles.cos()], 1).flatten()
        h = torch.cat([(state - powers[:2] @ given["shift"]) / (powers @ given["variance"]).sqrt(), features])
        for i in "01":
            added = functional.linear(features, *pair(f"{i}.time")) + (h if i == "1" else 0)
            h = functional.layer_norm(functional.silu(functional.linear(h, *pair(i))) + added, [8], *pair(f"{i}.norm"))
        return functional.linear(h, *pair("2"))

    jacobians = torch.stack([torch.func.jacfwd(field)(state) for state in x])
    return given | {
        "rich.velocity": torch.stack([field(state) for state in x]),
        "rich.divergence": torch.einsum("bii->b", jacobians),
        "rich.estimate": torch.einsum("bi,bij,bj->b", x, jacobians, x),
    }


def main(path: str) -> None:
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_grad_enabled(False)
    layers = nn.ModuleList([nn.Linear(6, 10), nn.Linear(10, 7, bias=False), nn.Linear(7, 3)])
    for parameter in layers.parameters():
        parameter *= 3
    x, conditioning = torch.randn(5, 3), torch.randn(5, 2)
    times = [0.9, 0.7, 0.65, 0.2, -0.1]
    tensors = {f"layer.{name}": value for name, value in layers.state_dict().items()}
    tensors |= {"x": x, "conditioning": conditioning, "times": torch.tensor(times)}

    def field_with(activation: Callable[[Tensor], Tensor]) -> Field:
        def field(state: Tensor, t: float) -> Tensor:
            h = torch.cat([conditioning, torch.full((len(state), 1), t), state], 1)
            for index, layer in enumerate(layers):
                h = layer(h if index == 0 else activation(h))
            return h

        return field

    for method in (centred_euler, euler, midpoint, heun, rk4, rk4_three_eighths):
        state = x
        for begin, end in pairwise(times):
            state = method(field_with(functional.silu), state, begin, end - begin)
        tensors[method.__name__] = state

    activations = {
        "silu": nn.SiLU(),
        "gelu": nn.GELU(),
        "gelu_tanh": nn.GELU("tanh"),
        "elu": nn.ELU(),
        "selu": nn.SELU(),
        "tanh": nn.Tanh(),
        "relu": nn.ReLU(),
    }
    tensors |= {name: field_with(activation)(x, 0.25) for name, activation in activations.items()}
    tensors |= adaptive_case(lambda state, t, i: field_with(functional.silu)(state.expand_as(x), t)[i : i + 1], x)
    save_file(tensors | rich_case(x, 0.25), path)


if __name__ == "__main__":
    main(sys.argv[1])
