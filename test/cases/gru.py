"""Writes gru.safetensors: small random GRUs, and what PyTorch makes of them in float64.

`stack` is two bidirectional layers of nn.GRU on a packed batch of unequal lengths. `onnx` is one layer in ONNX's
default form, which nn.GRU cannot express: gates in the order z, r, n and the reset gate before the product.
"""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.utils import rnn

STEPS, BATCH, INPUTS, HIDDEN = 9, 4, 5, 7


def normal(*shape: int, scale: float = 1.0) -> Tensor:
    """Values that float32 holds exactly."""
    return (torch.randn(shape) * scale).double()


def stack() -> dict[str, Tensor]:
    net = torch.nn.GRU(INPUTS, HIDDEN, num_layers=2, bidirectional=True).double()
    x, h0, lengths = normal(STEPS, BATCH, INPUTS), normal(4, BATCH, HIDDEN), torch.tensor([4, STEPS, 1, 6])
    packed, state = net(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False), h0)
    y, _ = rnn.pad_packed_sequence(packed)
    return dict(net.named_parameters()) | {"x": x, "h0": h0, "lengths": lengths.int(), "y": y, "state": state}


def onnx() -> dict[str, Tensor]:
    w_ih, w_hh = normal(3 * HIDDEN, INPUTS, scale=0.5), normal(3 * HIDDEN, HIDDEN, scale=0.5)
    b_ih, b_hh = normal(3 * HIDDEN, scale=0.3), normal(3 * HIDDEN, scale=0.3)
    x, h0 = normal(STEPS, BATCH, INPUTS), normal(1, BATCH, HIDDEN)
    (w_z, w_r, w_n), (b_z, b_r, b_n) = w_hh.chunk(3), b_hh.chunk(3)
    h, outputs = h0[0], []
    for projected in x @ w_ih.T + b_ih:
        x_z, x_r, x_n = projected.chunk(3, 1)
        z, r = (x_z + h @ w_z.T + b_z).sigmoid(), (x_r + h @ w_r.T + b_r).sigmoid()
        h = torch.lerp((x_n + (r * h) @ w_n.T + b_n).tanh(), h, z)
        outputs.append(h)
    weights = {"weight_ih_l0": w_ih, "weight_hh_l0": w_hh, "bias_ih_l0": b_ih, "bias_hh_l0": b_hh}
    return weights | {"x": x, "h0": h0, "y": torch.stack(outputs), "state": h[None]}


def main() -> None:
    torch.manual_seed(0)
    cases = {"stack": stack(), "onnx": onnx()}
    tensors = {
        f"{prefix}.{name}": tensor.detach().contiguous().clone()
        for prefix, each in cases.items()
        for name, tensor in each.items()
    }
    save_file(tensors, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
