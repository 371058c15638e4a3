"""python check.py LIBRARY: holds the custom operators of tileweld_torch.py against PyTorch in float64, on the GPU."""

import sys
from collections.abc import Callable
from pathlib import Path

try:
    import torch
except ImportError:
    print("skipped: this example needs PyTorch")
    sys.exit()

import tileweld_torch as tw
import torch.nn.functional as F
from torch import Tensor, nn

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}

# Each check returns a call of tileweld and what it should give. Modules become float64 once tileweld has their weights.
Check = tuple[Callable[[], Tensor], Tensor]


def hyena(dtype: torch.dtype, width: int = 64, length: int = 500) -> Check:
    in_proj, out_proj, hidden, last = (
        nn.Linear(*size) for size in ((width, 3 * width), (width, width), (1, 64), (64, width))
    )
    convs = [nn.Conv1d(width, width, 3, padding=1, groups=width) for _ in range(2)]
    modules = nn.ModuleList([in_proj, out_proj, hidden, last, *convs]).to(dtype)
    x, fused = torch.randn(2, length, width, dtype=dtype), tw.hyena(in_proj, convs, [hidden, last], out_proj, length)
    modules.double()
    value, *gates = in_proj(x.double()).mT.chunk(3, 1)
    taps = last(F.silu(hidden(torch.linspace(0, 1, length, dtype=torch.float64)[:, None]))).T
    y = torch.fft.irfft(torch.fft.rfft(value, 2 * length) * torch.fft.rfft(taps, 2 * length))[..., :length]
    return lambda: fused(x), out_proj((y * convs[0](gates[0]) * convs[1](gates[1])).mT)


def triangle(dtype: torch.dtype, width: int = 128, size: int = 40) -> Check:
    norms, linears = [nn.LayerNorm(width) for _ in range(2)], [nn.Linear(width, width) for _ in range(6)]
    modules = nn.ModuleList(norms + linears).to(dtype)
    z, mask = torch.randn(1, size, size, width, dtype=dtype), torch.rand(1, size, size) > 0.2
    fused = tw.triangle(norms, linears)
    modules.double()
    x = norms[0](z.double())
    a, b = (mask[..., None] * linears[i](x) * linears[i + 1](x).sigmoid() for i in (0, 2))
    return lambda: fused(z, mask), linears[4](norms[1](torch.einsum("nikh,njkh->nijh", a, b))) * linears[5](x).sigmoid()


def dilated_conv(dtype: torch.dtype, width: int = 32) -> Check:
    norm, conv = nn.BatchNorm1d(width), nn.Conv1d(width, width, 11, dilation=4, padding="same")
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    block = nn.Sequential(norm, nn.ReLU(), conv).to(dtype).eval()
    x, fused = torch.randn(3, width, 1000, dtype=dtype), tw.dilated_conv(norm, conv)
    return lambda: fused(x), block.double()(x.double()) + x


def ode(dtype: torch.dtype, dim: int = 8, steps: int = 10) -> Check:
    field = nn.Sequential(nn.Linear(dim + 1, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, dim)).to(dtype)
    x, fused = torch.randn(200, dim), tw.ode(list(field[::2]))
    field.double()
    y = x.double()
    for step in range(steps):
        y = y + field(F.pad(y, (0, 1), value=(step + 0.5) / steps)) / steps
    return lambda: fused(x, steps), y


def gru(dtype: torch.dtype) -> Check:
    module = nn.GRU(32, 64, 2).to(dtype)
    x, h, fused = torch.randn(20, 4, 32, dtype=dtype), torch.randn(2, 4, 64, dtype=dtype), tw.gru(module)
    return lambda: torch.cat(fused(x, h)), torch.cat(module.double()(x.double(), h.double()))


def replayed(call: Callable[[], Tensor]) -> Tensor:
    """A capture succeeds only if the operator keeps to PyTorch's stream and allocator."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = call()
    graph.replay()
    return output.clone()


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
    checks: list[Callable[[torch.dtype], Check]] = [hyena, triangle, dilated_conv, ode, gru]
    failures = 0
    for check in checks:
        for dtype, tolerance in TOLERANCES.items():
            call, want = check(dtype)
            got = call()
            error = float((got - want).norm() / want.norm())
            passed = error <= tolerance and torch.equal(replayed(call), got)
            failures += not passed
            print(f"{check.__name__:14}{dtype!s:16}{error:9.1e}  {'ok' if passed else 'WRONG'}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
