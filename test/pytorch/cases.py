"""Each module beside the stock one that it replaces."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import pytest
import stock
import torch
from torch import nn

import tileweld


class Case(NamedTuple):
    stock: Callable
    convert: Callable
    shapes: Callable  # of the inputs, from a batch and a length
    length: int = 24
    masked: bool = False

    def pair(self, device, dtype=torch.float32):
        """The stock module in double on the CPU, and tileweld's with the same weights."""
        original = self.stock()
        with torch.no_grad():
            for each in original.parameters():
                each.add_(0.03 * torch.randn_like(each))
        original.to(dtype)
        return copy.deepcopy(original).double(), self.convert(original).to(device)

    def inputs(self, device, dtype=torch.float32, batch=3, length=None):
        made = [
            torch.randn(shape).to(device, dtype).requires_grad_() for shape in self.shapes(batch, length or self.length)
        ]
        return [made[0], (made[1] > -1).to(dtype)] if self.masked else made


def with_flash_fft_conv(module):
    module.conv = tileweld.nn.FFTConv(module.points)
    return module


def triangle(make, width):
    shapes = lambda batch, n: [(batch, n, n, width), (batch, n, n)]  # noqa: E731
    return Case(make, tileweld.nn.TriangleMultiplication.from_torch, shapes, 9, masked=True)


def mixer(length=24, **filters):
    convert = lambda module: tileweld.nn.HyenaMixer.from_torch(module, max_length=400)  # noqa: E731
    return Case(lambda: stock.Evo2Filters(8, 4, **filters), convert, lambda batch, n: [(batch, n, 24)], length)


CASES = {
    "gru": Case(
        lambda: nn.GRU(6, 20, 2, bidirectional=True, batch_first=True),
        tileweld.nn.GRU.from_torch,
        lambda batch, n: [(batch, n, 6), (4, batch, 20)],
        5,
    ),
    "openfold": triangle(lambda: stock.OpenFoldTriangle(16, 24, outgoing=True), 16),
    "boltz": triangle(lambda: stock.BoltzTriangle(16, outgoing=False), 16),
    "fft_conv": Case(
        lambda: stock.GatedConvolution(4, 150, 512), with_flash_fft_conv, lambda b, n: [(b, 4, n)] * 3, 160
    ),
    "hyena": Case(
        lambda: stock.HyenaOperator(16, 200, 3), tileweld.nn.Hyena.from_torch, lambda b, n: [(b, n, 16)], 140
    ),
    "short_mixer": mixer(taps=7),
    "medium_mixer": mixer(140, taps=128),
    "long_mixer": mixer(140, modes=4),
    "convolutions": Case(
        lambda: nn.Sequential(nn.Conv1d(4, 16, 1), stock.ResidualUnit(16, 3, 1), stock.ResidualUnit(16, 5, 3)),
        tileweld.nn.DilatedConvStack.from_torch,
        lambda batch, n: [(batch, 4, n)],
    ),
    "sampler": Case(
        lambda: stock.Sampler(stock.mlp(4, 16, 16, 3)),
        lambda module: stock.Sampler(tileweld.nn.Flow.from_torch(module.net), tileweld.odeint),
        lambda batch, n: [(batch + n, 3)],
    ),
    "velocity": Case(
        lambda: stock.Velocity(stock.mlp(4, 16, 3, activation=nn.Tanh)),
        lambda module: stock.Velocity(tileweld.nn.Flow.from_torch(module.net)),
        lambda batch, n: [(batch + n, 3)],
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)

BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}


def joined(results):
    return torch.cat([each.flatten() for each in ([results] if isinstance(results, torch.Tensor) else results)])


def error(got, want):
    got, want = (joined(each).detach().double().cpu() for each in (got, want))
    assert got.shape == want.shape
    return float((got - want).norm() / want.norm())


def in_double(inputs):
    return [each.detach().double().cpu().requires_grad_(each.requires_grad) for each in inputs]


def step(module, inputs, run=None):
    """The results, the gradients of the inputs, and those of the parameters."""
    y = joined((module if run is None else run)(*inputs))
    d_y = torch.arange(len(y), device=y.device).mul(7).remainder(17).sub(8).div(8).to(y.dtype)
    wanted = [each for each in inputs if each.requires_grad]
    gradients = torch.autograd.grad(y, [*wanted, *module.parameters()], d_y)
    return y.detach(), gradients[: len(wanted)], gradients[len(wanted) :]


def assert_steps_agree(got, want, bound):
    errors = [error(*pair) for pair in zip(got, want, strict=True)]
    assert errors[0] <= bound and max(errors) <= 3 * bound and all(each == each for each in errors), errors
