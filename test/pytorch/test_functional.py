"""Every option of the functions, in float32 on each device against float64 on the CPU."""

import pytest
import torch
from cases import error, joined

import tileweld.functional as F


class Draw:
    """The same numbers on any device."""

    def __init__(self, device, dtype):
        self.device, self.dtype, self.random, self.leaves = device, dtype, torch.Generator().manual_seed(2), []

    def fixed(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.device, self.dtype)

    def __call__(self, *shape, scale=1):
        self.leaves.append((self.fixed(*shape) * scale).requires_grad_())
        return self.leaves[-1]

    def linear(self, outputs, inputs):
        return self(outputs, inputs, scale=inputs**-0.5), self(outputs)

    def norm(self, channels):
        return F.Norm(self(channels), self(channels), self.fixed(channels), self.fixed(channels).square() + 0.5)

    def cell(self, inputs, hidden):
        (w_ih, b_ih), (w_hh, b_hh) = self.linear(3 * hidden, inputs), self.linear(3 * hidden, hidden)
        return w_ih, w_hh, b_ih, b_hh

    def flow(self):
        hidden = [F.FlowLayer(self.linear(8, n), self.linear(8, 4), n == 8, (self(8), self(8))) for n in (7, 8)]
        inputs = F.FlowInputs(self.fixed(2), self.fixed(2, 3), self.fixed(3, 3) / 20 + 1)
        return {"layers": [*hidden, self.linear(3, 8)], "inputs": inputs, "epsilon": 0.01}

    def triangle(self):
        layers = {name: self.linear(8, 8) for name in ("proj_a", "gate_a", "proj_b", "gate_b", "proj_out", "gate_out")}
        return layers | {"norm_in": (self(8), None), "norm_out": None}


LENGTHS = torch.tensor([5, 0, 900])


def triangle_on_itself(d):
    z = d(2, 1, 7, 7, 8)
    return F.triangle(z, d.fixed(7, 7) > 0, **d.triangle(), residual=z, dropout=d.fixed(1, 7, 8), gate_reads_raw=True)


def running_statistics(d):
    norm = d.norm(5)
    block = F.Block(d(6, 5, 3), d(6), norm, dilation=2, padding="causal", batch_statistics=True, momentum=0.3)
    return F.dilated_conv(d(3, 5, 20), block, lengths=LENGTHS), norm.mean, norm.variance


CALLS = {
    "fft_conv": lambda d: F.fft_conv(
        d(3, 200, 4).mT, d(2, 170), pre_gate=d(3, 4, 200), skip=d(4), lead=30, lengths=LENGTHS, use_cufft=False
    ),
    "mixer": lambda d: F.hyena_mixer(
        d(2, 4, 50),
        [d(2, 4, 50) for _ in range(3)],
        long_filters=[(d(2, 50), d(4))],
        gate_filters=[d.linear(4, 4), None, d.linear(2, 5)],
    ),
    "hyena": lambda d: F.hyena(
        d(2, 30, 5),
        in_proj=d.linear(12, 5),
        gate_filters=[d.linear(4, 3)] * 2,
        long_filters=[(d(4, 9), None)],
        out_proj=d.linear(7, 4),
    ),
    "triangle_on_itself": triangle_on_itself,
    "triangle": lambda d: F.triangle(
        d(7, 7, 8), **d.triangle(), residual=d(7, 7, 8), direction="incoming", epsilon=0.1
    ),
    "cuequivariance": lambda d: F.triangle_multiplicative_update(
        d(1, 7, 7, 8),
        "incoming",
        None,
        d(8),
        d(8),
        *d.linear(12, 8),
        *d.linear(12, 8),
        d(6),
        d(6),
        *d.linear(8, 6),
        *d.linear(8, 8),
    ),
    "dilated_conv": lambda d: F.dilated_conv(
        d(3, 30, 5).mT,
        F.Block(
            d(6, 5, 3), d(6), d.norm(5), d.norm(6), 2, (1, 0), ("leaky_relu", 0.25), "gelu_sigmoid", "softplus", 1e-3
        ),
        residual=d(3, 6, 31),
    ),
    "running_statistics": running_statistics,
    "stack": lambda d: F.dilated_conv_stack(
        d(3, 5, 20),
        [
            F.Stage(
                F.Block(d(5, 5, 3), before="elu"), residual="stack_input", output=1, output_scale=0.5, accumulate=True
            ),
            F.Stage(F.Block(d(2, 5, 3), padding="valid"), output=0),
            F.Stage(F.Block(d(5, 5, 1), after="selu"), input=0, output=1, accumulate=True),
        ],
        lengths=LENGTHS,
    ),
    "ode": lambda d: F.ode(
        d(5, 3),
        [d.linear(8, 9), d.linear(3, 8)],
        3,
        t1=-1.0,
        method="heun",
        activation="gelu",
        columns=("conditioning", "time", "state"),
        time_features=d.fixed(6, 4),
        conditioning=d(1, 2),
        clamp=(-0.5, None),
        trajectory_steps=[0, 2],
        kernel="wide",
    ),
    "autonomous": lambda d: F.ode(
        d(5, 3),
        [d.linear(8, 3), d.linear(3, 8)],
        d.fixed(4),
        method=F.Tableau([[], [0.5]], [0.3, 0.7], [0, 0.5]),
        columns=["state"],
    )[0],
    "flow_parts": lambda d: F.ode(d(5, 3), times=2, method="midpoint", **d.flow())[0],
    "flow_times": lambda d: F.ode_field(d(5, 3), t=d.fixed(5), **d.flow()),
    "ode_field": lambda d: F.ode_field(d(5, 3), [d.linear(8, 6), d.linear(7, 8)], 0.3, conditioning=d(5, 2)),
    "gru": lambda d: F.gru(
        d(6, 3, 4),
        [(None, d.cell(4, 20)), ((d(60, 20, scale=0.2), d(60, 20, scale=0.2)), d.cell(20, 20))],
        d(3, 3, 20),
        lengths=LENGTHS,
        dropout=[d.fixed(6, 3, 20)],
        resets=d.fixed(6, 3) > 0.5,
        gate_order="zrn",
        reset_before=True,
    ),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_options(call, device):
    results = []
    for where in ((device, torch.float32), ("cpu", torch.float64)):
        with torch.no_grad():
            inferred = joined(call(Draw(*where)))
        draw = Draw(*where)
        y = joined(call(draw))
        results.append((inferred, y, torch.autograd.grad(y, draw.leaves, draw.fixed(len(y)))))
    errors = [error(*pair) for pair in zip(*results, strict=True)]
    assert errors[0] <= 1e-5 and errors[1] <= 1e-5 and errors[2] <= 3e-5


def in_two_calls(d, taps):
    state = F.HyenaState()
    weights = {"long_filters": [(taps, d(4))], "gate_filters": [d.linear(4, 3), None], "form": "causal", "state": state}
    prompt = F.hyena_mixer(d(3, 4, 50), [d(3, 4, 50), d(3, 4, 50)], lengths=LENGTHS, **weights)
    return prompt, F.hyena(d(3, 1, 5), in_proj=d.linear(12, 5), out_proj=d.linear(2, 4), **weights), state.tensor


# By what the refusal of their gradients names.
WITHOUT_GRADIENTS = {
    "upsample": lambda d: F.dilated_conv(
        d(3, 5, 9), F.Block(d(5, 6, 7), upsample=3, padding="causal"), lengths=LENGTHS
    ),
    "gate": lambda d: F.dilated_conv(d(3, 5, 9), F.Block(d(6, 5, 3), gate=True), sample_bias=d.fixed(3, 6)),
    "stride": lambda d: F.dilated_conv_stack(
        d(3, 5, 21),
        [
            F.Stage(F.Block(d(4, 5, 3), stride=2), sample_bias=0),
            F.Stage(F.Block(d(4, 4, 4), upsample=2), scale=0.5),
            F.Stage(F.Block(d(4, 4, 3)), addend="previous", output=0),
        ],
        lengths=LENGTHS,
        sample_biases=[d.fixed(3, 4)],
    ),
    "stateful": lambda d: in_two_calls(d, d(2, 9)),
    "stateful|modal": lambda d: in_two_calls(d, F.Modes(-d(2, 3).abs(), d(2, 3))),
    "divergence": lambda d: F.ode(d(5, 3), times=2, divergence=True, **d.flow())[::2],
    "divergence is": lambda d: F.ode_field(d(5, 3), t=d.fixed(5), divergence=True, noise=d.fixed(5, 3), **d.flow()),
    "adaptive": lambda d: F.ode(d(5, 3), times=2, t1=0.3, method=F.Adaptive(1e-6), trajectory_steps=[1], **d.flow())[
        :2
    ],
}


@pytest.mark.parametrize("name", WITHOUT_GRADIENTS)
def test_options_without_gradients(name, device):
    call = WITHOUT_GRADIENTS[name]
    with torch.no_grad():
        assert error(call(Draw(device, torch.float32)), call(Draw("cpu", torch.float64))) <= 1e-5
    if device == "cuda":
        with pytest.raises(NotImplementedError, match=name):
            call(Draw(device, torch.float32))


@torch.no_grad()
def test_adaptive_steps_are_counted_alike(device):
    def solve(d):
        return F.ode(d(9, 3), method=F.Adaptive(max_steps=6), divergence=True, **d.flow())

    (y, _, _, steps, arrived), want = solve(Draw(device, torch.float64)), solve(Draw("cpu", torch.float64))
    assert steps.tolist() == want[3].tolist() and arrived.tolist() == want[4].tolist()
    assert 0 < arrived.sum() < 9 and torch.equal(y.isnan().all(1), ~arrived)


def test_bad_arguments_are_named(device):
    d = Draw(device, torch.float32)
    with pytest.raises(TypeError, match="has no option dilation"):
        F.fft_conv(d(1, 2, 8), d(2, 8), dilation=2)
    with pytest.raises(ValueError, match=r"u has 2 axes; expected \[batch, channels, length\]"):
        F.fft_conv(d(2, 8), d(2, 8))
    with pytest.raises(ValueError, match="there is no activation mish"):
        F.dilated_conv(d(1, 2, 8), F.Block(d(2, 2, 1), before="mish"))
    with pytest.raises(ValueError, match="stage 0 reads 1 as its input"):
        F.dilated_conv_stack(d(1, 2, 8), [F.Stage(F.Block(d(2, 2, 1)), input=1, output=0)])
    with pytest.raises(ValueError, match=r"the initial state is \[1, 2, 4\]; expected \[1, 1, 4\]"):
        F.gru(d(3, 1, 4), [(d.cell(4, 4), None)], d(1, 2, 4))


def test_the_librarys_refusals_become_exceptions(gpu):
    d = Draw(gpu, torch.float32)
    u, taps = d(1, 2, 8), d(2, 8)
    with pytest.raises(ValueError, match=r"pre_gate is \[1, 2, 7\]; expected \[1, 2, 8\]"):
        F.fft_conv(u, taps, pre_gate=d(1, 2, 7))
    with pytest.raises(TypeError, match="pre_gate: torch.float16 was given; expected torch.float32"):
        F.fft_conv(u, taps, pre_gate=u.half())
    with pytest.raises(ValueError, match="filter points to host memory"):
        F.fft_conv(u, taps.cpu())
    with pytest.raises(ValueError, match="keep: all was given; expected one of activations nothing"):
        F.fft_conv(u, taps, keep="all")
    with pytest.raises(NotImplementedError, match="the limit is"):
        F.fft_conv(d(1, 2, 1).expand(1, 2, 2**22 + 1), taps)
    with pytest.raises(NotImplementedError, match="no gradient for mask"):
        F.triangle(d(1, 7, 7, 8), d(1, 7, 7), **d.triangle())


@pytest.mark.parametrize(
    ("name", "switch"), [("gru", "cudnn.rnn"), ("dilated_conv", "cudnn.conv"), ("triangle", "cuda.matmul")]
)
def test_float_follows_its_own_tf32_switch(name, switch, gpu):
    want = CALLS[name](Draw("cpu", torch.float64))
    for other in ("cudnn.rnn", "cudnn.conv", "cuda.matmul"):
        backend, kind = other.split(".")
        setting = getattr(getattr(torch.backends, backend), kind)
        setting.fp32_precision = "tf32"
        got = CALLS[name](Draw(gpu, torch.float32))
        setting.fp32_precision = "ieee"
        assert (1e-5 < error(got, want) <= 3e-3) if other == switch else error(got, want) <= 1e-5
