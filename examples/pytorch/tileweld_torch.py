"""The five operators as PyTorch custom operators, on PyTorch's stream and allocator, for inference.

Each function takes PyTorch modules, and returns a function of tensors that torch.compile and CUDA graphs can capture.
Every call reads the modules and packs their weights anew, and raises ValueError for a setting that it cannot honour.
A backward pass raises too. Call `load` first, with the library built from binding.cpp.
"""

import ctypes
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Weights = list[Tensor | None]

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
    _library.tileweld_run.restype = ctypes.c_char_p


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(f"tileweld: {fault}")


def _describe(tensor: Tensor | None) -> _Tensor:
    if tensor is None:
        return _Tensor()
    _require(tensor.dtype in _TYPES, f"no operator takes a tensor of {tensor.dtype}")
    _require(1 <= tensor.dim() <= 4, f"no operator takes a tensor with {tensor.dim()} axes")
    return _Tensor(
        tensor.data_ptr(), _TYPES.index(tensor.dtype), tensor.dim(), _Axes(*tensor.shape), _Axes(*tensor.stride())
    )


def _define(name: str, inputs: str, make_outputs: Callable[..., list[Tensor]]) -> None:
    """Registers tileweld::<name>. `make_outputs` gives empty outputs, so it also serves to trace shapes."""

    def run(weights: list[Tensor], numbers: list[float], *tensors: Tensor | None) -> list[Tensor]:
        outputs = make_outputs(weights, *tensors)
        views = list(map(_describe, [*tensors, *outputs, *(each if each.numel() else None for each in weights)]))
        stream = torch.cuda.current_stream().cuda_stream
        call = _Call(
            (_Tensor * len(views))(*views),
            len(views),
            (ctypes.c_double * len(numbers))(*numbers),
            len(numbers),
            stream,
            *_ALLOCATOR,
        )
        element_type = next(view.type for view in views[-len(weights) :] if view.rank > 1)  # of the first matrix
        if failure := _library.tileweld_run(name.encode(), element_type, ctypes.byref(call)):
            raise RuntimeError(f"tileweld: {failure.decode()}")
        return outputs

    schema = f"(Tensor[] weights, float[] numbers, {inputs}) -> Tensor[]"
    defined = torch.library.custom_op(f"tileweld::{name}", run, mutates_args=(), schema=schema)
    defined.register_fake(lambda weights, _numbers, *tensors: make_outputs(weights, *tensors))


_define("hyena", "Tensor x", lambda weights, x: [x.new_empty(*x.shape[:-1], len(weights[2]))])
_define("triangle", "Tensor z, Tensor? mask", lambda _, z, _mask: [torch.empty_like(z)])
_define("dilated_conv", "Tensor x", lambda _, x: [torch.empty_like(x)])
_define("ode", "Tensor x", lambda _, x: [torch.empty_like(x)])
_define(
    "gru",
    "Tensor x, Tensor h",  # a layer has eight weights, whether it has one direction or two
    lambda weights, x, h: [x.new_empty(*x.shape[:-1], h.shape[-1] * len(h) * 8 // len(weights)), torch.empty_like(h)],
)


def _run(name: str, weights: Weights, numbers: list[float], x: Tensor, *others: Tensor | None) -> list[Tensor]:
    _require(not torch.is_autocast_enabled("cuda"), "autocast is on; convert the modules and inputs instead")
    # Autograd overlooks a list that holds a None, and would let a backward pass skip the weights.
    tensors = [x.new_empty(0) if each is None else each for each in weights]
    return list(getattr(torch.ops.tileweld, name)(tensors, numbers, x, *others))


# A module's own code never runs, so it must have nothing to add.
def _require_kind(kind: type[nn.Module], module: nn.Module) -> None:
    _require(isinstance(module, kind), f"got {type(module).__name__}; expected nn.{kind.__name__}")
    _require(type(module).forward is kind.forward, f"{type(module).__name__} has its own forward")


def _require_unhooked(attributes: dict[str, Any]) -> None:
    hooked = "forward" in attributes or attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]
    _require(not hooked, "a module has forward hooks; remove them")


def _weights(kind: type[nn.Module], *modules: nn.Module) -> Weights:
    for module in modules:
        _require_kind(kind, module)
        _require_unhooked(vars(module))
    return [tensor for module in modules for tensor in (module.weight, module.bias)]


def _expect(module: nn.Module, setting: str, *allowed: object) -> None:
    found = getattr(module, setting)
    if found not in allowed:
        raise ValueError(
            f"tileweld: {type(module).__name__} has {setting}={found!r}; expected {' or '.join(map(repr, allowed))}"
        )


def _same_padded(conv: nn.Conv1d, groups: int) -> Weights:
    weights = _weights(nn.Conv1d, conv)
    _expect(conv, "groups", groups)
    _expect(conv, "stride", (1,))
    _expect(conv, "padding_mode", "zeros")
    reach = conv.dilation[0] * (conv.kernel_size[0] - 1)
    equivalents = [] if reach % 2 else [(reach // 2,)] if reach else [(0,), "valid"]
    _expect(conv, "padding", "same", *equivalents)
    return weights


def hyena(
    in_proj: nn.Linear,
    gate_convs: Sequence[nn.Conv1d],
    filter_layers: Sequence[nn.Linear],
    out_proj: nn.Linear,
    length: int,
) -> Callable[[Tensor], Tensor]:
    """x [B, L, D] -> y, for L up to `length`. `filter_layers` are the two of the long filter, around a SiLU."""

    def call(x: Tensor) -> Tensor:
        _require(len(filter_layers) == 2, "expected two filter layers")
        weights = _weights(nn.Linear, in_proj, out_proj, *filter_layers)
        for conv in gate_convs:
            _, bias = _same_padded(conv, out_proj.in_features)
            _expect(conv, "out_channels", out_proj.in_features)
            _expect(conv, "in_channels", out_proj.in_features)
            _expect(conv, "dilation", (1,))
            _require(conv.kernel_size[0] % 2 == 1, "a gate's Conv1d has an even kernel_size; expected an odd one")
            weights += [conv.weight[:, 0], bias]
        return _run("hyena", weights, [length], x)[0]

    return call


def triangle(norms: Sequence[nn.LayerNorm], linears: Sequence[nn.Linear]) -> Callable[[Tensor, Tensor | None], Tensor]:
    """z [B, N, N, C], mask [B, N, N] -> the outgoing update. `linears` are a, b and the output, each then its gate."""

    def call(z: Tensor, mask: Tensor | None) -> Tensor:
        _require(len(norms) == 2 and len(linears) == 6, "expected two norms and six linear layers")
        weights = _weights(nn.LayerNorm, *norms) + _weights(nn.Linear, *linears)
        _expect(norms[0], "normalized_shape", (linears[0].in_features,))
        _expect(norms[1], "normalized_shape", (linears[0].out_features,))
        _require(norms[0].eps == norms[1].eps, "the two norms differ in eps; expected one value for both")
        return _run("triangle", weights, [norms[0].eps], z, mask)[0]

    return call


def dilated_conv(norm: nn.BatchNorm1d, conv: nn.Conv1d) -> Callable[[Tensor], Tensor]:
    """x [B, C, L] -> conv(relu(norm(x))) + x, with `norm` in eval mode and `conv` same-padded."""

    def call(x: Tensor) -> Tensor:
        weights = [*_same_padded(conv, 1), *_weights(nn.BatchNorm1d, norm), norm.running_mean, norm.running_var]
        _expect(conv, "out_channels", conv.in_channels)
        _require(norm.running_mean is not None, "BatchNorm1d has no statistics; expected track_running_stats=True")
        _require(not norm.training, "BatchNorm1d is in training mode; call eval()")
        return _run("dilated_conv", weights, [conv.dilation[0], norm.eps], x)[0]

    return call


def ode(layers: Sequence[nn.Linear]) -> Callable[[Tensor, int], Tensor]:
    """x [B, dim] in float32, steps -> x carried from t = 0 to 1 along the SiLU network of [x, t]."""
    return lambda x, steps: _run("ode", _weights(nn.Linear, *layers), [operator.index(steps)], x)[0]


def gru(module: nn.GRU) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A batch x and its state h -> what `module` returns."""
    _require_kind(nn.GRU, module)
    attributes = vars(module)  # torch.compile refuses to look at the module itself

    def call(x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        _require_unhooked(attributes)
        _require(not (attributes["training"] and attributes["dropout"]), "GRU's dropout is active; call eval()")
        plain = all(name in attributes["_parameters"] for name in attributes["_flat_weights_names"])
        _require(plain, "GRU has parametrized weights; expected plain parameters")
        weights = [
            attributes["_parameters"].get(f"{part}_l{layer}{direction}")
            for layer in range(attributes["num_layers"])
            for direction in ("", "_reverse")
            for part in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        ]
        time = int(attributes["batch_first"])
        y, last = _run("gru", weights, [], x.transpose(0, time), h)
        return y.transpose(0, time), last

    return call
