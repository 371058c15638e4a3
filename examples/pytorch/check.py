"""python check.py LIBRARY: holds the custom operators of tileweld_torch.py against PyTorch in float64, on the GPU."""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

try:
    import torch
except ImportError:
    print("skipped: this example needs PyTorch")
    sys.exit()

import tileweld_torch as tw
import torch.nn.functional as F
from torch import Tensor, nn

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}


class Case:
    """Modules, tileweld's call of them, and the same formula in PyTorch, as a function of their float64 copies."""

    def __init__(self, modules: nn.Module, call: Callable[[], Tensor], formula: Callable[[Any], Tensor]) -> None:
        self.modules, self.call, self.formula = modules, call, formula

    def fault(self, got: Tensor | None = None) -> str:
        """What is wrong with a result, by default that of a fresh call; empty if nothing is."""
        got = self.call() if got is None else got
        want = self.formula(copy.deepcopy(self.modules).double())
        error = float((got - want).norm() / want.norm())
        return "" if error <= TOLERANCES[next(self.modules.parameters()).dtype] else f"the error is {error:.1e}"


def stirred(dtype: torch.dtype, *modules: nn.Module) -> nn.ModuleList:
    """In eval mode, and with no norm left at its ones and zeros."""
    for module in modules:
        if "Norm" in type(module).__name__:
            for tensor in module.state_dict().values():
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
    return nn.ModuleList(modules).to(dtype).eval()


def hyena(dtype: torch.dtype, outputs: int = 64, bias: bool = True, **conv: object) -> Case:
    width, length = 64, 500
    linears = [nn.Linear(*size, bias) for size in ((width, 3 * width), (width, outputs), (1, 64), (64, width))]
    conv = {"out_channels": width, "kernel_size": 3, "padding": 1, "groups": width, "bias": bias} | conv
    convs = [nn.Conv1d(width, **conv) for _ in range(2)]
    x, fused = torch.randn(2, length, width, dtype=dtype), tw.hyena(linears[0], convs, linears[2:], linears[1], length)

    def formula(modules: nn.ModuleList) -> Tensor:
        in_proj, out_proj, hidden, last, *filters = modules
        value, *gates = in_proj(x.double()).mT.chunk(3, 1)
        taps = last(F.silu(hidden(torch.linspace(0, 1, length, dtype=torch.float64)[:, None]))).T
        y = torch.fft.irfft(torch.fft.rfft(value, 2 * length) * torch.fft.rfft(taps, 2 * length))[..., :length]
        return out_proj((y * filters[0](gates[0]) * filters[1](gates[1])).mT)

    return Case(stirred(dtype, *linears, *convs), lambda: fused(x), formula)


def triangle(dtype: torch.dtype, bias: bool = True, last_norm: nn.Module | None = None, **norm: object) -> Case:
    width, size = 128, 40
    norm = {"normalized_shape": width, "bias": bias} | norm
    norms = [nn.LayerNorm(**norm), last_norm or nn.LayerNorm(**norm)]
    linears = [nn.Linear(width, width, bias) for _ in range(6)]
    z, mask = torch.randn(1, size, size, width, dtype=dtype), torch.rand(1, size, size) > 0.2
    fused = tw.triangle(norms, linears)

    def formula(modules: nn.ModuleList) -> Tensor:
        norm_in, norm_out, *layers = modules
        x = norm_in(z.double())
        a, b = (mask[..., None] * layers[i](x) * layers[i + 1](x).sigmoid() for i in (0, 2))
        return layers[4](norm_out(torch.einsum("nikh,njkh->nijh", a, b))) * layers[5](x).sigmoid()

    return Case(stirred(dtype, *norms, *linears), lambda: fused(z, mask), formula)


def dilated_conv(dtype: torch.dtype, norm: nn.Module | None = None, **conv: object) -> Case:
    conv = {"out_channels": 32, "kernel_size": 11, "dilation": 4, "padding": 20} | conv
    modules = stirred(dtype, norm or nn.BatchNorm1d(32), nn.Conv1d(32, **conv))
    x, fused = torch.randn(3, 32, 1000, dtype=dtype), tw.dilated_conv(*modules)
    return Case(modules, lambda: fused(x), lambda block: block[1](block[0](x.double()).relu()) + x)


def ode(dtype: torch.dtype, bias: bool = True, middle: nn.Module | None = None, steps: int = 10) -> Case:
    modules = stirred(dtype, nn.Linear(9, 64, bias), middle or nn.Linear(64, 64, bias), nn.Linear(64, 8, bias))
    x, fused = torch.randn(200, 8) / 10, tw.ode(modules)

    def formula(layers: nn.ModuleList) -> Tensor:
        y = x.double()
        for step in range(steps):
            y = (
                y
                + layers[2](F.silu(layers[1](F.silu(layers[0](F.pad(y, (0, 1), value=(step + 0.5) / steps)))))) / steps
            )
        return y

    return Case(modules, lambda: fused(x, steps), formula)


def gru(dtype: torch.dtype, kind: type[nn.Module] = nn.GRU, training: bool = False, **settings: object) -> Case:
    module = kind(32, 64, 2, **settings).to(dtype).train(training)
    x = torch.randn(20, 4, 32, dtype=dtype)
    h, fused = torch.randn(4 if module.bidirectional else 2, 20 if module.batch_first else 4, 64), tw.gru(module)

    def joined(outputs: tuple[Tensor, Tensor]) -> Tensor:
        return torch.cat([each.flatten() for each in outputs])

    return Case(
        module, lambda: joined(fused(x, h.to(dtype))), lambda net: joined(net(x.double(), h.to(dtype).double()))
    )


def stays_current(case: Case) -> str:
    """A capture succeeds only if the operator keeps to PyTorch's stream and allocator."""
    torch.compiler.reset()
    compiled = torch.compile(case.call, backend="aot_eager", fullgraph=True)
    compiled()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.call()
    for change in changes(case.modules):
        graph.replay()
        for way, got in (("called", case.call()), ("compiled", compiled()), ("replayed", replayed)):
            if fault := case.fault(got):
                return f"{way} after {change}, {fault}"
    case.modules.load_state_dict({name: 0.9 * each for name, each in case.modules.state_dict().items()}, assign=True)
    return case.fault() or case.fault(compiled())


def changes(modules: nn.Module) -> Iterator[str]:
    modules.load_state_dict({name: 0.9 * each for name, each in modules.state_dict().items()})
    yield "load_state_dict"
    for parameter in modules.parameters():
        parameter.grad = parameter.clone()
    torch.optim.SGD(modules.parameters(), lr=0.1).step()
    yield "an optimizer's step"
    for tensor in (*modules.parameters(), *modules.buffers()):
        tensor.data.copy_(1.1 * tensor)
    yield "a write through .data"


def refuses(cause: str, call: Callable[[], object]) -> str:
    try:
        call()
    except (ValueError, TypeError, RuntimeError) as error:
        return "" if cause in str(error) else f"the error does not name {cause}: {error}"
    return "it is not refused"


def call_in_float(make: Callable[[torch.dtype], Case]) -> Tensor:
    return make(torch.float32).call()


def checks() -> Iterator[tuple[str, str]]:
    """Each check's name and its fault."""
    operators: list[Callable[..., Case]] = [hyena, triangle, dilated_conv, ode, gru]
    for make in operators:
        for dtype in TOLERANCES:
            yield f"{make.__name__} in {dtype}", make(dtype).fault()
        case = make(torch.float32)
        yield f"{make.__name__} follows its weights", stays_current(case)
        with torch.enable_grad():
            fault = refuses("no autograd formula", make(torch.float32, bias=False).call().sum().backward)
        yield f"{make.__name__} refuses a backward pass", fault
        yield f"{make.__name__} refuses autocast", refuses("autocast", torch.autocast("cuda")(case.call))
        yield f"{make.__name__} refuses float64", refuses("float32, float16 or bfloat16", make(torch.float64).call)
        case.modules.cpu()
        yield f"{make.__name__} refuses weights on the host", refuses("host memory", case.call)

    class Doubled(nn.Linear):  # type: ignore[misc]
        def forward(self, x: Tensor) -> Tensor:
            return 2 * super().forward(x)

    hooked = nn.Linear(64, 64)
    hooked.register_forward_hook(lambda _module, _inputs, y: 2 * y)
    honoured: list[partial[Case]] = [
        *(partial(make, bias=False) for make in operators),
        partial(hyena, outputs=48),
        partial(hyena, kernel_size=5, padding="same"),
        partial(triangle, eps=0.1),
        partial(triangle, elementwise_affine=False),
        partial(dilated_conv, padding="same"),
        partial(dilated_conv, kernel_size=4, dilation=3, padding="same"),
        partial(dilated_conv, kernel_size=1, padding="valid"),
        partial(dilated_conv, norm=nn.BatchNorm1d(32, eps=0.1, momentum=None, affine=False)),
        partial(ode, middle=nn.utils.parametrizations.orthogonal(nn.Linear(64, 64))),
        partial(gru, batch_first=True),
        partial(gru, bidirectional=True),
        partial(gru, dropout=0.5),
        partial(gru, training=True),
    ]
    for each in honoured:
        yield f"{each.func.__name__} honours {each.keywords}", each(torch.float32).fault()

    conv_settings = {"stride": 2, "padding": 0, "padding_mode": "reflect", "groups": 2, "out_channels": 128}
    convolving: list[Callable[..., Case]] = [hyena, dilated_conv]
    refused: list[tuple[str, partial[Case]]] = [
        *((key, partial(make, **{key: value})) for make in convolving for key, value in conv_settings.items()),
        ("dilation", partial(hyena, dilation=2, padding=2)),
        ("kernel_size", partial(hyena, kernel_size=4, padding="same")),
        ("padding", partial(dilated_conv, kernel_size=4, dilation=1, padding=1)),
        ("track_running_stats", partial(dilated_conv, norm=nn.BatchNorm1d(32, track_running_stats=False))),
        ("InstanceNorm1d", partial(dilated_conv, norm=nn.InstanceNorm1d(32, affine=True, track_running_stats=True))),
        ("eps", partial(triangle, last_norm=nn.LayerNorm(128, eps=0.1))),
        ("RMSNorm", partial(triangle, last_norm=nn.RMSNorm(128))),
        ("normalized_shape", partial(triangle, normalized_shape=(40, 128), elementwise_affine=False)),
        ("Tanh", partial(ode, middle=nn.Tanh())),
        ("own forward", partial(ode, middle=Doubled(64, 64))),
        ("hooks", partial(ode, middle=hooked)),
        ("integer", partial(ode, steps=2.5)),  # type: ignore[arg-type]
        ("dropout", partial(gru, dropout=0.5, training=True)),
        ("LSTM", partial(gru, kind=nn.LSTM)),
    ]
    for cause, each in refused:
        yield f"{each.func.__name__} refuses {each.keywords}", refuses(cause, partial(call_in_float, each))
    case = dilated_conv(torch.float32)
    case.modules.train()
    yield "dilated_conv refuses training mode", refuses("training mode", case.call)
    case = gru(torch.float32)
    nn.utils.parametrizations.weight_norm(case.modules, "bias_hh_l1")
    yield "gru refuses a parametrization", refuses("parametrized", case.call)


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if not torch.cuda.is_available():
        print("skipped: this example needs a GPU, and PyTorch found none")
        return 0
    tw.load(Path(sys.argv[1]))
    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    torch.manual_seed(1)
    failures = 0
    for name, fault in checks():
        failures += bool(fault)
        print(f"WRONG  {name}: {fault}" if fault else f"ok     {' '.join(name.split())}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
