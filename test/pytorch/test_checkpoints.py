"""Other projects' weights and results, from the folder that TILEWELD_DATA names."""

import os
from pathlib import Path

import pytest
import torch
from cases import error
from safetensors.torch import load_file

import tileweld


def load(name, device):
    path = Path(os.environ.get("TILEWELD_DATA", ""), f"{name}.safetensors")
    if not path.exists():
        pytest.skip("TILEWELD_DATA does not name a folder of trained models")
    return {key: x.float() if x.is_floating_point() else x for key, x in load_file(path, device).items()}


def check(module, weights, inputs, want):
    module.to(want.device).load_state_dict(weights)
    assert error(module(*inputs)[: len(want)], want) <= 1e-5
    assert error(tileweld.freeze(module)(*inputs)[: len(want)], want) <= 1e-5


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize(("names", "width"), [("openfold", 64), ("boltz", 128)])
def test_triangle(names, width, direction, device):
    file = load(f"triangle_{names}", device)
    module = tileweld.nn.TriangleMultiplication(width, 128, direction == "outgoing", names=names)
    check(module, {key: x for key, x in file.items() if "." in key}, (file["z"], file["mask"]), file[direction])


@pytest.mark.parametrize("order", [2, 3])
def test_hyenadna(order, device):
    file = load(f"hyenadna_order{order}", device)
    module = tileweld.nn.Hyena(24, 1026, order, emb_dim=5)
    weights = {key: x for key, x in file.items() if "." in key}
    for name in ("filter_fn.pos_emb.z", "filter_fn.pos_emb.t", "filter_fn.modulation.deltas"):
        assert error(module.state_dict()[name], weights[name]) <= 1e-5
    check(module, weights, [file["x"]], file["y"])


def test_g2p(device):
    file = load("g2p_gru", device)
    module = tileweld.nn.GRU(256, 256, device=device)
    parts = {"weight_ih": "w_ih", "weight_hh": "w_hh", "bias_ih": "b_ih", "bias_hh": "b_hh"}
    module.load_state_dict({f"{ours}_l0": file[f"enc_{theirs}"] for ours, theirs in parts.items()})
    letters = file["enc_emb"][file["letters"].long()]
    y, state = module(torch.nn.utils.rnn.pack_padded_sequence(letters, file["lengths"].cpu(), enforce_sorted=False))
    assert error(torch.nn.utils.rnn.pad_packed_sequence(y)[0], file["encoder_output"]) <= 1e-5
    assert error(state, file["encoder_state"]) <= 1e-5
