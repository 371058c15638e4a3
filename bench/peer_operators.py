"""Each operator of the benchmark as a PyTorch user would write it, on random inputs of a row's sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Call = Callable[[], object]
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
ConvUnit = tuple[Tensor, Tensor, Tensor, Tensor]  # the folded norm's scale and shift, the weight, the bias

LONGEST_DIRECT_FILTER = 128


@dataclass
class Candidate:
    name: str
    run: Call
    compiled: Callable[[Compiler], Call] | None  # None where torch.compile has nothing to add


def compilable(name: str, run: Callable[[], Tensor]) -> Candidate:
    return Candidate(name, run, lambda compiler: compiler(run))


def normal(dtype: torch.dtype, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(*shape, device="cuda") * scale).to(dtype)


def dense(dtype: torch.dtype, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    return normal(dtype, outputs, inputs, scale=inputs**-0.5), normal(dtype, outputs, scale=0.1)


def long_conv(channels: int, length: int, taps: int) -> Callable[[Tensor], Tensor]:
    size = 2 * length
    spectrum = torch.fft.rfft(normal(torch.float32, channels, 1, taps), n=size, norm="forward")
    return lambda u: torch.fft.irfft(torch.fft.rfft(u.float(), n=size) * spectrum, n=size, norm="forward")[..., :length]


def fft_conv(
    dtype: torch.dtype, B: int, D: int, L: int, K: int | None = None, G: int | None = None
) -> Iterator[Candidate]:
    u, before, after = (normal(dtype, B, D, L) for _ in range(3))
    groups, taps = G or D, K or L
    convolve = long_conv(groups, L, taps)
    yield compilable("cuFFT", lambda: (convolve((u * before).view(B, groups, -1, L)).view(B, D, L) * after).to(dtype))
    if taps <= LONGEST_DIRECT_FILTER:
        weight = normal(dtype, D, 1, taps)
        yield compilable("conv1d", lambda: F.conv1d(u * before, weight, padding=taps - 1, groups=D)[..., :L] * after)


def hyena(dtype: torch.dtype, B: int, D: int, L: int) -> Iterator[Candidate]:
    x, into, out_of = normal(dtype, B, L, D), dense(dtype, 3 * D, D), dense(dtype, D, D)
    taps, bias, convolve = normal(dtype, 2 * D, 1, 3), normal(dtype, 2 * D), long_conv(D, L, L)

    def shifted_sum(gates: Tensor) -> Tensor:
        padded = F.pad(gates, (1, 1))
        return sum((padded[..., k : k + L] * taps[:, :, k] for k in range(3)), bias[:, None])

    def run(short_conv: Callable[[Tensor], Tensor]) -> Tensor:
        streams = F.linear(x, *into).transpose(1, 2)
        gates = short_conv(streams[:, D:])
        return F.linear(
            (convolve(streams[:, :D, None])[:, :, 0] * gates[:, :D] * gates[:, D:]).to(dtype).transpose(1, 2), *out_of
        )

    yield compilable("cuFFT, conv1d", lambda: run(lambda gates: F.conv1d(gates, taps, bias, padding=1, groups=2 * D)))
    yield compilable("cuFFT, shifted sums", lambda: run(shifted_sum))


def triangle(
    dtype: torch.dtype, B: int, N: int, C: int, H: int, incoming: int = 0, in_place: int = 0, limit_mb: int = 0
) -> Iterator[Candidate]:
    """PyTorch has no low-memory mode, so `limit_mb` changes nothing."""
    z, mask = normal(dtype, B, N, N, C), (normal(dtype, B, N, N, 1) > -1).to(dtype)
    into, gate, out_of = dense(dtype, 4 * H, C)[0], dense(dtype, C, C)[0], dense(dtype, C, H)[0]
    norm_in, norm_out = (normal(dtype, C), normal(dtype, C)), (normal(dtype, H), normal(dtype, H))

    def run() -> Tensor:
        x = F.layer_norm(z, (C,), *norm_in)
        values, gates = F.linear(x, into).chunk(2, -1)
        a, b = (values * gates.sigmoid() * mask).permute(0, 3, 1, 2).contiguous().chunk(2, 1)
        t = (a.mT @ b if incoming else a @ b.mT).permute(0, 2, 3, 1)
        update = F.linear(F.layer_norm(t, (H,), *norm_out), out_of) * F.linear(x, gate).sigmoid()
        return z.add_(update) if in_place else update

    yield compilable("cuBLAS", run)


def conv_unit(dtype: torch.dtype, channels: int, taps: int, layout: torch.memory_format) -> ConvUnit:
    scale, shift, bias = normal(dtype, 3, channels, 1, 1).unbind()
    weight = normal(dtype, channels, channels, 1, taps, scale=(channels * taps) ** -0.5)
    return scale, shift, weight.contiguous(memory_format=layout), bias


def apply_unit(x: Tensor, unit: ConvUnit, dilation: int) -> Tensor:
    scale, shift, weight, bias = unit
    return F.conv2d(torch.addcmul(shift, x, scale).relu(), weight, padding="same", dilation=(1, dilation)) + bias


def dilated_conv(
    dtype: torch.dtype, B: int, C: int, L: int, K: int, dilation: int, channels_first: int = 0
) -> Iterator[Candidate]:
    layout = torch.contiguous_format if channels_first else torch.channels_last
    x, unit = normal(dtype, B, C, 1, L).contiguous(memory_format=layout), conv_unit(dtype, C, K, layout)
    yield compilable("cuDNN", lambda: apply_unit(x, unit, dilation) + x)


def splice_tower(dtype: torch.dtype, B: int, C: int, L: int) -> Iterator[Candidate]:
    def run(x: Tensor, units: list[tuple[ConvUnit, ConvUnit, int]]) -> Tensor:
        for first, second, dilation in units:
            x = x + apply_unit(apply_unit(x, first, dilation), second, dilation)
        return x

    sizes = [size for size in ((11, 1), (11, 4), (21, 10), (41, 25)) for _ in range(4)]
    for name, layout in (("channels first", torch.contiguous_format), ("channels last", torch.channels_last)):
        units = [(conv_unit(dtype, C, taps, layout), conv_unit(dtype, C, taps, layout), step) for taps, step in sizes]
        yield compilable(
            f"cuDNN, {name}", partial(run, normal(dtype, B, C, 1, L).contiguous(memory_format=layout), units)
        )


def vocoder(dtype: torch.dtype, B: int, L: int, channels_first: int) -> Iterator[Candidate]:
    """Piper's decoder. Its input is channels first, but it may go on in either layout."""

    def decoder(layout: torch.memory_format) -> Callable[[], Tensor]:
        def layer(rows: int, columns: int, taps: int, outputs: int) -> tuple[Tensor, Tensor]:
            weight = normal(dtype, rows, columns, 1, taps, scale=(rows * columns * taps / outputs) ** -0.5)
            return weight.contiguous(memory_format=layout), normal(dtype, outputs, scale=0.02)

        def convolve(x: Tensor, weights: tuple[Tensor, Tensor], dilation: int = 1) -> Tensor:
            return F.conv2d(x, *weights, 1, (0, dilation * (weights[0].shape[3] // 2)), (1, dilation))

        z, first, last = normal(dtype, B, 192, 1, L), layer(256, 192, 7, 256), layer(1, 32, 7, 1)
        branches = ((3, (1, 2)), (5, (2, 6)), (7, (3, 12)))
        levels = [
            (up, layer(2 * c, c, 2 * up, c), [[(layer(c, c, taps, c), d) for d in pair] for taps, pair in branches])
            for c, up in ((128, 8), (64, 8), (32, 4))
        ]

        def run() -> Tensor:
            x = convolve(z.contiguous(memory_format=layout), first)
            for factor, up, blocks in levels:
                x = F.conv_transpose2d(F.leaky_relu(x, 0.1), *up, (1, factor), (0, factor // 2))
                ends = []
                for block in blocks:
                    ends.append(x)
                    for weights, dilation in block:
                        ends[-1] = ends[-1] + convolve(F.leaky_relu(ends[-1], 0.1), weights, dilation)
                x = (ends[0] + ends[1] + ends[2]) / 3
            return convolve(F.leaky_relu(x), last).tanh()

        return run

    yield compilable("cuDNN, channels first", decoder(torch.contiguous_format))
    yield compilable("cuDNN, channels last", decoder(torch.channels_last))


def ode(dtype: torch.dtype, B: int, dim: int, hidden: int, layers: int, steps: int) -> Iterator[Candidate]:
    """The time column is folded into one bias for each step, so that every product stays aligned."""
    start, first, last = normal(torch.float32, B, dim), dense(dtype, hidden, dim)[0], dense(dtype, dim, hidden)
    middle = [dense(dtype, hidden, hidden) for _ in range(layers - 1)]
    biases = [normal(dtype, hidden) for _ in range(steps)]

    def euler_step(x: Tensor, bias: Tensor) -> Tensor:
        h = F.silu(F.linear(x.to(dtype), first, bias))
        for layer in middle:
            h = F.silu(F.linear(h, *layer))
        return torch.add(x, F.linear(h, *last), alpha=1 / steps)

    def run(step: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        x = start
        for bias in biases:
            x = step(x, bias)
        return x

    yield Candidate("cuBLAS", partial(run, euler_step), lambda compiler: partial(run, compiler(euler_step)))


def gru(dtype: torch.dtype, T: int, B: int, I: int, H: int, layers: int, directions: int) -> Iterator[Candidate]:  # noqa: E741
    network = torch.nn.GRU(I, H, layers, bidirectional=directions == 2).to("cuda", dtype)
    network.flatten_parameters()
    yield Candidate("cuDNN", partial(network, normal(dtype, T, B, I), normal(dtype, layers * directions, B, H)), None)


OPERATORS: dict[str, Callable[..., Iterator[Candidate]]] = {
    make.__name__: make for make in (fft_conv, hyena, triangle, dilated_conv, splice_tower, vocoder, ode, gru)
}
