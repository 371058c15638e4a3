"""python program_test.py SPLICE: converts checkpoints laid out as OpenSpliceAI's, and holds splice against PyTorch."""

import gzip
import random
import subprocess
import sys
import tempfile
from pathlib import Path

try:
    import torch
    from safetensors.torch import save_file
except ImportError:
    print("skipped: this test needs PyTorch and safetensors")
    sys.exit()

import torch.nn.functional as F
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples/splice"))
from convert_openspliceai import convert

GROUPS_BY_FLANK = {80: (11, 1), 400: (11, 4), 2000: (21, 10), 10000: (41, 25)}  # each adds four units to the one before


def make_network(flank, width=32):
    def skip():
        return nn.ModuleDict({"conv": nn.Conv1d(width, width, 1)})

    def unit(taps, dilation):
        parts = {f"conv{half}": nn.Conv1d(width, width, taps, dilation=dilation, padding="same") for half in "12"}
        for half in "12":
            parts[f"batchnorm{half}"] = norm = nn.BatchNorm1d(width)
            for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                tensor.uniform_(0.5, 1.5)
        return nn.ModuleDict(parts)

    units = nn.ModuleList()
    for sizes in (sizes for least, sizes in GROUPS_BY_FLANK.items() if least <= flank):
        units.extend([*(unit(*sizes) for _ in range(4)), skip()])
    ends = {"initial_conv": nn.Conv1d(4, width, 1), "initial_skip": skip(), "final_conv": nn.Conv1d(width, 3, 1)}
    return nn.ModuleDict(ends | {"residual_units": units}).eval()


def probabilities(network, gene, flank):
    """Of an acceptor and then a donor, position by position."""
    one_hot = torch.tensor([[base == channel for base in gene] for channel in "ACGT"]).double()
    x = network.double().initial_conv(F.pad(one_hot, (flank // 2, flank // 2))[None])
    total = network.initial_skip.conv(x)
    for each in network.residual_units:
        if "conv" in each:
            total = total + each.conv(x)
        else:
            middle = each.conv1(F.leaky_relu(each.batchnorm1(x), 0.1))
            x = x + each.conv2(F.leaky_relu(each.batchnorm2(middle), 0.1))
    return network.final_conv(total)[0, :, flank // 2 : -flank // 2].softmax(0)[1:].T.flatten()


def main(model):
    def splice(text):
        command = [sys.argv[1], "--threshold=0", "--chunk=200", model, "-"]
        return subprocess.run(command, input=gzip.compress(text.encode()), capture_output=True)

    gene = "".join(random.Random(1).choices("ACGTX", k=300))
    for flank, prefix in zip(GROUPS_BY_FLANK, ("", "module.", "", "module."), strict=True):
        network = make_network(flank)
        tensors, metadata = convert(network.state_dict(prefix=prefix))
        save_file(tensors, model, metadata)
        done = splice(f">gene\n{gene}\n")
        assert done.returncode == 0, done.stderr
        got = torch.tensor([float(line.split()[3]) for line in done.stdout.splitlines()], dtype=torch.float64)
        torch.testing.assert_close(got, probabilities(network, gene, flank), rtol=0, atol=1e-5)

    done = splice(f">gene\n{gene * 30}\n>gene\nACGT\n")
    assert (done.returncode, done.stdout) == (1, b""), "a late fault in a pipe must leave the output empty"
    print("splice agrees with PyTorch for every flank")


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("skipped: this test needs a GPU, and PyTorch found none")
        sys.exit()
    torch.manual_seed(1)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        main(Path(folder) / "model.safetensors")
