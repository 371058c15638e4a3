"""The five operators as PyTorch custom operators, on PyTorch's stream and allocator, for inference.

Each function takes PyTorch modules, packs their weights once, and returns a function of tensors that torch.compile and
CUDA graphs can capture. Call `load` first, with the library built from binding.cpp.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

# In the order of tileweld::element_type.
_TYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.bool,
    torch.uint8,
    torch.int32,
    torch.int64,
)
_Axes = ctypes.c_longlong * 4
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p)
_Deallocate = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_library: ctypes.CDLL


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("extents", _Axes),
        ("strides", _Axes),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("tensors", ctypes.POINTER(_Tensor)),
        ("tensor_count", ctypes.c_int),
        ("numbers", ctypes.POINTER(ctypes.c_double)),
        ("number_count", ctypes.c_int),
        ("stream", ctypes.c_void_p),
        ("allocate", _Allocate),
        ("deallocate", _Deallocate),
        ("context", ctypes.c_void_p),
    )


def _from_pytorch(size: int, stream: int | None, _context: int | None) -> int:
    try:
        return int(torch.cuda.caching_allocator_alloc(size, stream=stream or 0))
    except torch.OutOfMemoryError:
        return 0


_ALLOCATOR = _Allocate(_from_pytorch), _Deallocate(lambda data, *_: torch.cuda.caching_allocator_delete(data))


def load(library: Path) -> None:
    global _library
    _library = ctypes.CDLL(str(library.resolve()))
    _library.tileweld_create.restype = _library.tileweld_run.restype = ctypes.c_char_p


def _describe(tensor: Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    return _Tensor(
        tensor.data_ptr(), _TYPES.index(tensor.dtype), tensor.dim(), _Axes(*tensor.shape), _Axes(*tensor.stride())
    )


def _call(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> object:
    views = (_Tensor * len(tensors))(*map(_describe, tensors))
    values = (ctypes.c_double * len(numbers))(*numbers)
    stream = torch.cuda.current_stream().cuda_stream
    return ctypes.byref(_Call(views, len(views), values, len(values), stream, *_ALLOCATOR))


def _check(failure: bytes | None) -> None:
    if failure:
        raise RuntimeError(f"tileweld: {failure.decode()}")


class _Operator:
    """Owns a created operator. Custom operators take it as the integer `handle`."""

    def __init__(self, name: str, dtype: torch.dtype, weights: Sequence[Tensor | None], *numbers: float) -> None:
        handle = ctypes.c_void_p()
        _check(
            _library.tileweld_create(name.encode(), _TYPES.index(dtype), _call(weights, numbers), ctypes.byref(handle))
        )
        self.handle = handle.value
        weakref.finalize(self, _library.tileweld_destroy, handle)


def _define(name: str, signature: str, make_outputs: Callable[..., Tensor | tuple[Tensor, ...]]) -> None:
    """Registers tileweld::<name>. `make_outputs` gives empty outputs, so it also serves to trace shapes."""

    def run(handle: int, *arguments: Tensor | int | None) -> Tensor | tuple[Tensor, ...]:
        outputs = make_outputs(*arguments)
        tensors = [each for each in arguments if not isinstance(each, int)]
        tensors += outputs if isinstance(outputs, tuple) else [outputs]
        numbers = [each for each in arguments if isinstance(each, int)]
        _check(_library.tileweld_run(ctypes.c_void_p(handle), _call(tensors, numbers)))
        return outputs

    operator = torch.library.custom_op(f"tileweld::{name}", run, mutates_args=(), schema=f"(int handle, {signature}")
    operator.register_fake(lambda _handle, *arguments: make_outputs(*arguments))


_define("hyena", "Tensor x) -> Tensor", torch.empty_like)
_define("triangle", "Tensor z, Tensor? mask) -> Tensor", lambda z, _mask: torch.empty_like(z))
_define("dilated_conv", "Tensor x) -> Tensor", torch.empty_like)
_define("ode", "Tensor x, int steps) -> Tensor", lambda x, _steps: torch.empty_like(x))
_define(
    "gru",
    "Tensor x, Tensor h) -> (Tensor, Tensor)",
    lambda x, h: (x.new_empty(*x.shape[:2], h.shape[2]), torch.empty_like(h)),
)


def _parameters(*modules: nn.Module) -> list[Tensor | None]:
    return [tensor for module in modules for tensor in (module.weight, module.bias)]


def hyena(
    in_proj: nn.Linear,
    gate_convs: Sequence[nn.Conv1d],
    filter_layers: Sequence[nn.Linear],
    out_proj: nn.Linear,
    length: int,
) -> Callable[[Tensor], Tensor]:
    """x [B, L, D] -> y, for L up to `length`."""
    short_filters = [tensor for conv in gate_convs for tensor in (conv.weight[:, 0], conv.bias)]
    made = _Operator(
        "hyena", in_proj.weight.dtype, _parameters(in_proj, out_proj, *filter_layers) + short_filters, length
    )
    return lambda x: torch.ops.tileweld.hyena(made.handle, x)


def triangle(norms: Sequence[nn.LayerNorm], linears: Sequence[nn.Linear]) -> Callable[[Tensor, Tensor | None], Tensor]:
    """z [B, N, N, C], mask [B, N, N] -> the outgoing update. `linears` are a, b and the output, each then its gate."""
    made = _Operator("triangle", linears[0].weight.dtype, _parameters(*norms, *linears))
    return lambda z, mask: torch.ops.tileweld.triangle(made.handle, z, mask)


def dilated_conv(norm: nn.BatchNorm1d, conv: nn.Conv1d) -> Callable[[Tensor], Tensor]:
    """x [B, C, L] -> conv(relu(norm(x))) + x, same-padded."""
    weights = [*_parameters(norm), norm.running_mean, norm.running_var, *_parameters(conv)]
    made = _Operator("dilated_conv", conv.weight.dtype, weights, conv.dilation[0], norm.eps)
    return lambda x: torch.ops.tileweld.dilated_conv(made.handle, x)


def ode(layers: Sequence[nn.Linear]) -> Callable[[Tensor, int], Tensor]:
    """x [B, dim] in float32, steps -> x carried from t = 0 to 1 along the SiLU network of [x, t]."""
    made = _Operator("ode", layers[0].weight.dtype, _parameters(*layers))
    return lambda x, steps: torch.ops.tileweld.ode(made.handle, x, steps)


def gru(module: nn.GRU) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """x [T, B, I], h [layers, B, H] -> what `module` returns."""
    if module.bidirectional or module.batch_first or not module.bias:
        raise ValueError("this example wraps GRUs that run forward, time first, with biases")
    made = _Operator("gru", module.weight_ih_l0.dtype, list(module.parameters()))
    return lambda x, h: torch.ops.tileweld.gru(made.handle, x, h)
