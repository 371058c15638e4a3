"""Writes triangle.safetensors: a small triangle update in every form, computed by PyTorch in float64."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

BATCH, LENGTH, CHANNELS, HIDDEN = 2, 5, 12, 10


class TriangleUpdate(nn.Module):
    """The layers have OpenFold's names."""

    def __init__(self) -> None:
        super().__init__()
        self.layer_norm_in = nn.LayerNorm(CHANNELS)
        self.linear_a_p = nn.Linear(CHANNELS, HIDDEN)
        self.linear_a_g = nn.Linear(CHANNELS, HIDDEN)
        self.linear_b_p = nn.Linear(CHANNELS, HIDDEN)
        self.linear_b_g = nn.Linear(CHANNELS, HIDDEN)
        self.layer_norm_out = nn.LayerNorm(HIDDEN)
        self.linear_z = nn.Linear(HIDDEN, CHANNELS)
        self.linear_g = nn.Linear(CHANNELS, CHANNELS)

    def forward(self, z: Tensor, mask: Tensor, equation: str, gate_reads_raw: bool) -> Tensor:
        x = self.layer_norm_in(z)
        a = mask[..., None] * self.linear_a_g(x).sigmoid() * self.linear_a_p(x)
        b = mask[..., None] * self.linear_b_g(x).sigmoid() * self.linear_b_p(x)
        gate = self.linear_g(z if gate_reads_raw else x).sigmoid()
        update: Tensor = gate * self.linear_z(self.layer_norm_out(torch.einsum(equation, a, b)))
        return update


def main() -> None:
    torch.manual_seed(1)
    model = TriangleUpdate().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    z = 2 * torch.randn(BATCH, LENGTH, LENGTH, CHANNELS) + 0.5
    mask = (torch.rand(BATCH, LENGTH, LENGTH) < 0.8).float()
    tensors = {"z": z, "mask": mask, **{name: value.clone() for name, value in model.state_dict().items()}}

    model.double()
    for direction, equation in (("outgoing", "nikh,njkh->nijh"), ("incoming", "nkih,nkjh->nijh")):
        for suffix, raw in (("", False), ("_raw_gate", True)):
            tensors[direction + suffix] = model(z.double(), mask.double(), equation, raw).contiguous()
    save_file(tensors, str(Path(__file__).with_suffix(".safetensors")))


if __name__ == "__main__":
    main()
