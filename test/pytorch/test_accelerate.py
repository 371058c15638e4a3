import copy

import pytest
import stock
import torch
from cases import error
from torch import nn
from torch.nn import functional as F

import tileweld


class Written(nn.Module):
    """Two convolutions and a norm, under any forward."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        self.a, self.b, self.norm = nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def test_a_whole_model_keeps_its_parameters_and_results(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = nn.Sequential(stock.ResidualUnit(8, 3, 1), stock.ResidualUnit(8, 3, 2))
            self.mixers = nn.ModuleList([stock.HyenaOperator(8, 12, 2), nn.GRU(8, 8), nn.LSTM(8, 8)])
            self.pair = stock.BoltzTriangle(8, outgoing=True)

        def forward(self, x):
            x = self.mixers[0](self.tower(x).mT)
            x = self.mixers[2](self.mixers[1](x)[0])[0]
            return self.pair(x[:, None] + x[:, :, None].flip(-1), x.new_ones(2, 12, 12))

    model = Model().to(device)
    original, parameters = copy.deepcopy(model), dict(model.named_parameters())
    state = torch.get_rng_state()
    report = tileweld.accelerate(model)
    assert torch.equal(state, torch.get_rng_state())
    assert list(report.swapped) == ["tower", "mixers.0", "mixers.1", "pair"]
    assert "left mixers.2: there is no operator for LSTM" in str(report)
    assert "swapped tower: Sequential -> DilatedConvStack" in str(report)
    assert all(parameters[name] is each for name, each in model.named_parameters())
    assert list(model.state_dict()) == list(original.state_dict()) and model.tower[1].conv1.dilation == (2,)
    x = torch.randn(2, 8, 12, device=device)
    assert error(model(x), original(x)) <= 1e-4
    assert not tileweld.accelerate(model).swapped


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.b(F.pad(m.a(x).relu(), (2, 0))).tanh(),
        lambda m, x: torch.relu(x + F.leaky_relu(m.a(m.norm(x)), 0.3)),
        lambda m, x: (lambda y: m.b(F.pad(y, (1, 1))) + y)(m.a(x).sigmoid()),
        lambda m, x: m.a(x) + m.a(F.gelu(x, approximate="tanh")),
    ],
)
def test_convolutions_are_recognised_however_they_are_written(run, device):
    model = Written(run).to(device)
    original = copy.deepcopy(model)
    assert list(tileweld.accelerate(model).swapped) == [""]
    x = torch.randn(2, 4, 11, device=device)
    assert error(model(x), original(x)) <= 1e-5


def with_hook():
    model = stock.ResidualUnit(4, 3, 1)
    model.conv1.register_forward_hook(lambda *_: None)
    return model


def with_dropout():
    model = stock.HyenaOperator(4, 9, 2)
    model.dropout.p = 0.1
    return model


class Scaled(stock.OpenFoldTriangle):
    def forward(self, z, mask):
        return 1.01 * super().forward(z, mask)


class Described(stock.ResidualUnit):
    def receptive_field(self):
        return 5


class OwnGRU(nn.GRU):
    pass


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (with_hook, "conv1 has hooks"),
        (with_dropout, "has dropout"),
        (lambda: Scaled(4, 4, True), "computes something else"),
        (lambda: Described(4, 3, 1), "would lose receptive_field"),
        (lambda: OwnGRU(3, 3), "expected torch.nn.GRU itself"),
        (lambda: nn.Sequential(nn.ReLU(), nn.Conv1d(4, 4, 3, stride=2)), "has a stride"),
        (lambda: nn.Sequential(nn.ReLU(), nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")), "other than zeros"),
        (lambda: nn.Sequential(nn.ELU(2), nn.Conv1d(4, 4, 3)), "no operator has the activation"),
        (lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)), "1 has no place"),
        (lambda: nn.Sequential(nn.Dropout(0.1), nn.Conv1d(4, 4, 3)), "0 has no place"),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), nn.Conv1d(4, 4, 3)), "changes its input"),
        (lambda: nn.Sequential(nn.Conv1d(4, 4, 3)), "nothing to fuse"),
        (lambda: Written(lambda m, x: m.a(x.relu()) * 2), "mul has no place"),
        (lambda: Written(lambda m, x: m.a(x.relu() if m.training else x)), "differs between training"),
        (lambda: Written(lambda m, x: m.a(x.relu()) if x.sum() > 0 else x), "cannot be traced"),
        (lambda: Written(lambda m, x: m.b(F.pad(x, (1, 1), value=1.0))), "does more than add zeros"),
        (lambda: Written(lambda m, x: m.c(x) + m.a(x), c=nn.Conv1d(4, 1, 1)), "broadcast"),
    ],
)
def test_what_cannot_be_honoured_is_left_with_its_reason(make, reason):
    model = make()
    kind = type(model)
    report = tileweld.accelerate(model)
    assert type(model) is kind and not report.swapped and reason in report.left[""]
