"""Writes dilated_conv.safetensors: random inputs, and what PyTorch's own layers make of them in float64."""

from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

BATCH, CHANNELS, LENGTH, TAPS, DILATION = 2, 3, 40, 4, 3
REACH = DILATION * (TAPS - 1)


def main() -> None:
    torch.manual_seed(0)
    x = torch.randn(BATCH, CHANNELS, LENGTH, dtype=torch.float64)
    weight, bias = torch.randn(CHANNELS, CHANNELS, TAPS).double(), torch.randn(CHANNELS).double()
    gamma, beta, mean = torch.randn(3, CHANNELS).double()
    variance = torch.rand(CHANNELS).double() + 0.5

    def norm(h: torch.Tensor) -> torch.Tensor:
        return F.batch_norm(h, mean, variance, gamma, beta)

    def conv(h: torch.Tensor, left: int, right: int) -> torch.Tensor:
        return F.conv1d(F.pad(h, (left, right)), weight, bias, dilation=DILATION)

    def branch(h: torch.Tensor) -> torch.Tensor:
        return conv(norm(h).relu(), REACH // 2, REACH - REACH // 2)

    crop = x[..., REACH // 2 : REACH // 2 + LENGTH - REACH]
    trained = F.batch_norm(x, None, None, gamma, beta, training=True)
    unit = branch(branch(x)) + x
    sums = branch(x) + x[..., :1]
    tensors = {
        "x": x,
        "weight": weight,
        "bias": bias,
        "gamma": gamma,
        "beta": beta,
        "mean": mean,
        "variance": variance,
        "base": branch(x) + x,
        "valid": conv(x, 0, 0).relu() + crop,
        "causal": F.leaky_relu(norm(conv(F.gelu(x), REACH, 0)).tanh() + x, 0.25),
        "training": F.softplus(conv(F.silu(trained), 2, 11)),
        "batch_mean": x.mean((0, 2)),
        "batch_variance": x.var((0, 2), correction=0),
        "strided": F.conv1d(F.pad(x.relu(), (4, 5)), weight, bias, stride=3, dilation=DILATION),
        "transposed": F.conv_transpose1d(x.relu(), weight, bias, stride=2, padding=1),
        "transposed_causal": F.conv_transpose1d(x.relu(), weight, bias, stride=3)[..., : 3 * LENGTH],
        "gated": sums[:, :1].tanh() * sums[:, 1:2].sigmoid(),
        "stack": (unit + branch(unit)) / 2,
    }
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(__file__).with_suffix(".safetensors"))


if __name__ == "__main__":
    main()
