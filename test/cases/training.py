"""Writes training.safetensors: a small step of each operator, and the gradients that PyTorch gives it in float64.

Sizes and names are those of test/training/host_test.cpp. Every tensor is stored flat.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.nn.utils import rnn


class Case:
    def __init__(self):
        self.tensors, self.leaves, self.loss = {}, {}, 0

    def fixed(self, name, tensor):
        self.tensors[name] = tensor.clone()
        return tensor

    def leaf(self, name, *shape, scale=1.0):
        self.leaves[name] = self.fixed(name, torch.randn(shape) * scale).requires_grad_()
        return self.leaves[name]

    def linear(self, name, outputs, inputs):
        return self.leaf(f"{name}.weight", outputs, inputs, scale=inputs**-0.5), self.leaf(f"{name}.bias", outputs)

    def norm(self, name, channels):
        return self.leaf(f"{name}.weight", channels), self.leaf(f"{name}.bias", channels)

    def output(self, name, value):
        self.loss += (self.fixed(name, value) * self.fixed(f"d_{name}", torch.randn_like(value))).sum()

    def finish(self):
        gradients = torch.autograd.grad(self.loss, list(self.leaves.values()))
        return self.tensors | {f"d_{name}": gradient for name, gradient in zip(self.leaves, gradients, strict=True)}


def convolve(w, taps, skip, lead=0):
    taps = taps.repeat_interleave(w.shape[1] // len(taps), 0)
    padded = F.pad(w, (taps.shape[1] - 1 - lead, lead))
    return F.conv1d(padded, taps.flip(1)[:, None], groups=len(taps)) + skip[:, None] * w


def fft_conv(case):
    u, before, after = (case.leaf(name, 2, 4, 9) for name in ("u", "pre_gate", "post_gate"))
    case.output("y", convolve(u * before, case.leaf("filter", 2, 6), case.leaf("skip", 4), lead=2) * after)


def hyena(case):
    streams = F.linear(case.leaf("x", 2, 7, 4), *case.linear("in_proj", 12, 4)).mT.chunk(4, 1)
    filters = [case.linear(name, 3, 3) for name in ("gate_filter0", "gate_filter1", "gate_filter2", "value_filter")]
    *gates, value = (
        F.conv1d(F.pad(stream, (2, 0)), weight[:, None], bias, groups=3)
        for stream, (weight, bias) in zip(streams, filters, strict=True)
    )
    for i in range(2):
        value = convolve(value * gates[2 - i], case.leaf(f"taps{i}", 3, 7), case.leaf(f"skip{i}", 3))
    case.output("y", F.linear((value * gates[0]).mT, *case.linear("out_proj", 5, 3)))


def triangle(case):
    z, mask = case.leaf("z", 1, 4, 4, 6), case.fixed("mask", (torch.rand(1, 4, 4) > 0.2).double())
    x = F.layer_norm(z, (6,), *case.norm("norm_in", 6))

    def gated(name, operand, outputs):
        values = F.linear(operand, *case.linear(f"proj_{name}", outputs, operand.shape[-1]))
        return values * F.linear(x, *case.linear(f"gate_{name}", outputs, 6)).sigmoid()

    t = torch.einsum("bkih,bkjh->bijh", gated("a", x, 5) * mask[..., None], gated("b", x, 5) * mask[..., None])
    dropout = case.fixed("dropout", F.dropout(torch.ones(1, 1, 4, 6), 0.25))
    case.output("out", z + dropout * gated("out", F.layer_norm(t, (5,), *case.norm("norm_out", 5)), 6))


def dilated_conv(case):
    x = case.leaf("x", 2, 4, 9)
    mean, variance = case.fixed("running.mean", torch.randn(4)), case.fixed("running.variance", torch.rand(4) + 1)
    activated = F.batch_norm(x, mean, variance, *case.norm("norm", 4), training=True).relu()
    case.fixed("running.mean.after", mean)
    case.fixed("running.variance.after", variance)
    case.output("y", F.gelu(F.conv1d(activated, case.leaf("weight", 4, 4, 3), case.leaf("bias", 4), 1, 2, 2)) + x)


def ode(case):
    x, conditioning = case.leaf("x", 3, 2), case.leaf("conditioning", 3, 2)
    first, last = case.linear("0", 5, 5), case.linear("1", 2, 5)

    def field(state, t):
        return F.linear(F.silu(F.linear(torch.cat([conditioning, state, torch.full((3, 1), t)], 1), *first)), *last)

    for t, name in ((0.0, "trajectory"), (0.5, "y")):
        x = x + 0.5 * field(x + 0.25 * field(x, t), t + 0.25)
        case.output(name, x)


def gru(case):
    net = torch.nn.GRU(5, 6, num_layers=2, bidirectional=True)
    for cell, parameters in enumerate(net.all_weights):
        for name, parameter in zip(("w_ih", "w_hh", "b_ih", "b_hh"), parameters, strict=True):
            case.leaves[f"{cell}.{name}"] = case.fixed(f"{cell}.{name}", parameter)
    lengths = case.fixed("lengths", torch.tensor([2, 4, 1], dtype=torch.int32))
    packed = rnn.pack_padded_sequence(case.leaf("x", 4, 3, 5), lengths, enforce_sorted=False)
    packed, state = net(packed, case.leaf("initial_state", 4, 3, 6))
    case.output("y", rnn.pad_packed_sequence(packed)[0])
    case.output("final_state", state)


def main():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    tensors = {}
    for operator in (fft_conv, hyena, triangle, dilated_conv, ode, gru):
        case = Case()
        operator(case)
        tensors |= {
            f"{operator.__name__}.{name}": each.detach().flatten().clone() for name, each in case.finish().items()
        }
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
