"""What each module's own constructor and call take."""

import pytest
import stock
import torch
import torchdiffeq
from cases import error
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import tileweld


@pytest.mark.parametrize("arguments", [(3, 5), (3, 40, 3, False, True), (3, 5, 2, True, False, 0.0, True)])
def test_gru_is_built_and_called_as_pytorchs(arguments, device):
    modules = []
    for kind in (nn.GRU, tileweld.nn.GRU):
        torch.manual_seed(3)
        modules.append(kind(*arguments).to(device))
    original, fused = modules
    assert repr(fused) == repr(original)
    cells = original.num_layers * (1 + original.bidirectional)
    samples = [torch.randn(length, 3, device=device) for length in (2, 6, 1, 6)]
    h = torch.randn(cells, 4, original.hidden_size, device=device)
    for inputs in ([samples[1]], [samples[1], h[:, 0].contiguous()], [torch.randn(4, 4, 3, device=device)]):
        got, want = fused(*inputs), original(*inputs)
        assert [each.shape for each in got] == [each.shape for each in want] and error(got, want) <= 1e-5
    packed = pack_sequence(samples, enforce_sorted=False)
    (got, got_state), (want, want_state) = fused(packed, h), original(packed, h)
    assert error([got.data, got_state], [want.data, want_state]) <= 1e-5
    assert all(torch.equal(*pair) for pair in zip(got[1:], want[1:], strict=True))


def test_gru_dropout(device):
    original = nn.GRU(3, 8, 2, dropout=1.0).to(device)
    fused = tileweld.nn.GRU.from_torch(original)
    assert all(a is b for a, b in zip(fused.parameters(), original.parameters(), strict=True))
    x = torch.randn(5, 1, 3, device=device).expand(5, 4000, 3)
    assert error(fused(x), original(x)) <= 1e-5
    fused.dropout = original.dropout = 0.3
    got, want = fused(x)[0], original(x)[0]
    assert error(got.mean(1), want.mean(1)) < 0.05 and error(got.std(1), want.std(1)) < 0.05
    assert error(fused.eval()(x), original.eval()(x)) <= 1e-5


@pytest.mark.parametrize("names", ["openfold", "openfold_fused", "boltz"])
def test_triangle_starts_at_zero_and_adds_in_place(names, device):
    fused = tileweld.nn.TriangleMultiplication(8, 16, names=names).to(device)
    z = torch.randn(5, 5, 8, device=device)
    assert not fused(z).any()
    with torch.no_grad():
        for each in fused.parameters():
            each.normal_()
        want = z + fused(z)
        assert fused(z, inplace_safe=True, _add_with_inplace=True) is z
    assert error(z, want) <= 1e-5


@pytest.mark.parametrize(("points", "length", "taps"), [(256, 256, 256), (256, 200, 100), (32, 20, 20)])
def test_fft_conv_wraps_around_as_flash_fft_conv_does(points, length, taps, device):
    u, k = torch.randn(2, 3, length, device=device), torch.randn(3, taps, device=device)
    assert error(tileweld.nn.FFTConv(points)(u, k), stock.circular(u.double(), k.double(), points)) <= 1e-5


def test_a_frozen_fft_conv_takes_any_length(device):
    fused = tileweld.freeze(tileweld.nn.FFTConv(k=torch.randn(3, 3000, device=device)))
    for length in (3000, 700, 100, 3001):
        u = torch.randn(2, 3, length, device=device)
        assert error(fused(u), stock.circular(u.double(), fused.k.double(), 8192)) <= 1e-5


def test_new_hyenas_have_the_originals_names():
    for fused, original in (
        (tileweld.nn.Hyena(4, 9, 3, 8), stock.HyenaOperator(4, 9, 3)),
        (tileweld.nn.HyenaMixer(8, 4, taps=7), stock.Evo2Filters(8, 4, taps=7)),
        (tileweld.nn.HyenaMixer(8, 4, taps=128), stock.Evo2Filters(8, 4, taps=128)),
        (tileweld.nn.HyenaMixer(8, 4, modes=2), stock.Evo2Filters(8, 4, modes=2)),
    ):
        assert not any(fused.load_state_dict(original.state_dict()))
    with pytest.raises(ValueError, match="dropout is 0.1"):
        tileweld.nn.Hyena(4, 9, dropout=0.1)


def test_blocks_and_stacks_are_their_layers(device):
    first = tileweld.nn.DilatedConv(4, 4, 3, 2, "causal", activation=nn.LeakyReLU(0.2))
    pair = [
        tileweld.nn.DilatedConv(4, 4, 4, residual=False),
        tileweld.nn.DilatedConv(4, 4, 1, norm=False, residual=False),
    ]
    stack = tileweld.nn.DilatedConvStack(first, tileweld.nn.DilatedConvStack(*pair, residual=True)).to(device)
    x = torch.randn(3, 4, 20, device=device)
    y = x + first.conv(nn.functional.pad(nn.functional.leaky_relu(first.norm(x), 0.2), (4, 0)))
    assert error(first(x), y) <= 1e-5
    assert error(stack(x), y + pair[1].conv(pair[0].conv(pair[0].norm(y).relu()).relu())) <= 1e-5
    assert error(stack.eval()(x, torch.tensor([20, 7, 0]))[1, :, :7], stack(x[1, :, :7])) <= 1e-5
    assert stack(x.mT.contiguous().mT).mT.is_contiguous() or device == "cpu"
    with pytest.raises(ValueError, match="more than one value"):
        first.train()(x[:1, :, :1])


@pytest.mark.parametrize("method", ["euler", "midpoint", "heun2", "heun3", "rk4"])
@pytest.mark.parametrize("options", [None, {"step_size": 0.125}])
@pytest.mark.parametrize("times", [[0, 0.3, 0.5, 0.9], [1, 0]])
def test_odeint_is_torchdiffeqs(method, options, times, device):
    net = stock.mlp(3, 16, 2).to(device)
    x, t = torch.randn(5, 2, device=device), torch.tensor(times, dtype=torch.float32, device=device)
    want = torchdiffeq.odeint(stock.field_of(net), x, t, method=method, options=options)
    assert error(tileweld.odeint(net, x, t, method=method, options=options), want) <= 1e-5


@torch.no_grad()
def test_odeint_takes_adaptive_steps_by_default(device):
    net = stock.mlp(3, 16, 2).to(device)
    x, t = torch.randn(5, 2, device=device), torch.tensor([1.0, 0.6, -2.0], device=device)
    assert error(tileweld.odeint(net, x, t), torchdiffeq.odeint(stock.field_of(net), x, t)) <= 1e-5
    assert tileweld.odeint(net, x, t, options={"max_num_steps": 1})[-1].isnan().all()


@pytest.mark.parametrize("filters", [{"taps": 7}, {"taps": 128}, {"modes": 4}])
@pytest.mark.parametrize("is_frozen", [False, True])
@torch.no_grad()
def test_a_mixer_decodes_what_one_call_gives(filters, is_frozen, device):
    original = stock.Evo2Filters(8, 4, **filters).to(device)
    mixer = tileweld.nn.HyenaMixer.from_torch(original, stateful=is_frozen)
    u, state = torch.randn(2, 150, 24, device=device), tileweld.functional.HyenaState()
    if is_frozen:
        tileweld.freeze(mixer)
    parts = [mixer(part, state) for part in u.split([100, 48, 1, 1], 1)]
    assert error(torch.cat(parts, 1), original(u)) <= 1e-5


def test_a_reset_starts_a_gru_anew(device):
    original = nn.GRU(3, 20, 2, batch_first=True).to(device)
    x, resets = torch.randn(4, 9, 3, device=device), (torch.arange(9) == 5).expand(4, 9)
    want = torch.cat([original(part)[0] for part in x.split(5, 1)], 1)
    assert error(tileweld.nn.GRU.from_torch(original)(x, resets=resets)[0], want) <= 1e-5


def test_a_flow_is_a_function_for_any_solver(device):
    net = stock.mlp(3, 16, 2).to(device)
    x, t = torch.randn(5, 2, device=device), torch.tensor([0.0, 1.0], device=device)
    with torch.no_grad():
        assert (
            error(torchdiffeq.odeint(tileweld.nn.Flow(*net), x, t), torchdiffeq.odeint(stock.field_of(net), x, t))
            <= 1e-4
        )
    with pytest.raises(ValueError, match="method is implicit_adams"):
        tileweld.odeint(net, x, t, method="implicit_adams")
    with pytest.raises(ValueError, match="options has perturb"):
        tileweld.odeint(net, x, t, method="euler", options={"perturb": True})
    with pytest.raises(ValueError, match="no operator has the activation Mish"):
        tileweld.nn.Flow(*stock.mlp(3, 16, 2, activation=nn.Mish))
