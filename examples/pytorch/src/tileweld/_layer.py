"""An operator with its weights and options: what `create` makes in C++."""

from typing import Any, Literal, TypedDict

import torch
from torch import Tensor

from tileweld import _engines, _native
from tileweld._operator import Operator, registry
from tileweld._trees import Fields, Tree, encode, join, split


class Options(TypedDict, total=False):
    """What every operator takes."""

    precision: Literal["fp32", "tf32", "bf16"] | None
    """How float32 is multiplied. By default it follows PyTorch's TF32 switches."""
    keep: Literal["activations", "nothing"]
    """What the forward pass saves for the backward pass."""
    force_portable: bool
    shared_memory_limit: int


_COMMON_OPTIONS = tuple(Options.__annotations__)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _allows_tf32(switch: str) -> bool:
    """Reads `fp32_precision` of that part of `torch.backends`, without the layers of Python before it."""
    return torch._C._get_fp32_precision_getter("cuda", switch) == "tf32"


def _lowered(tree: Tree, dtype: torch.dtype) -> Tree:
    if isinstance(tree, list):
        return [_lowered(each, dtype) for each in tree]
    return tree.to(dtype) if isinstance(tree, Tensor) and tree.is_floating_point() else tree


def _plain_arguments(args: Fields) -> Fields | None:
    """Those that are given, if nothing traces, transforms or differentiates the call: it can skip the dispatcher."""
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    ):
        return None
    given = {}
    for name, value in args.items():
        if value is not None:
            if not _is_plain(value):
                return None
            given[name] = value
    return given


def _is_plain(value: Tree) -> bool:
    kind = type(value)
    if kind is Tensor:
        return not (value.requires_grad or value.is_neg())
    return all(map(_is_plain, value)) if kind is list else not issubclass(kind, Tensor)


class Layer:
    """`sizes` holds what the operator needs of the weights' shapes, to shape its outputs."""

    def __init__(self, operator: Operator, weights: Tree, options: Fields, sizes: Tree = ()) -> None:
        for name in options:
            if name not in operator.options and name not in _COMMON_OPTIONS:
                raise TypeError(f"{operator.name} has no option {name}")
        self.name = operator.name
        self.weights: list[Tensor] = []
        self.template = split(weights, self.weights)
        self.options = split(options, [])
        self.sizes = split(sizes, [])
        self.packed: dict[str, tuple[str, Tensor]] | None = None
        """Of a frozen layer: its text and its packed weights, by element type and precision."""

    def __call__(self, args: Fields, dtype: torch.dtype | None = None) -> list[Tensor]:
        """The first argument gives the device and, unless `dtype` does, the element type."""
        operator = registry[self.name]
        first: Tensor = next(iter(args.values()))
        if not first.is_cuda:
            given = {name: value for name, value in args.items() if value is not None}
            return operator.plain(join(self.template, iter(self.weights)), self.options, given)
        dtype = dtype or first.dtype
        if dtype != torch.float64 and torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")
            args = {name: _lowered(x, dtype) if name in operator.activations else x for name, x in args.items()}
        mode = self._mode(dtype)
        needs_training_class = operator.needs_training_class(self.sizes, args)
        plain = _plain_arguments(args) if self.packed and not needs_training_class else None
        if plain and (frozen := self._frozen(mode)):
            return operator.run_frozen(frozen[0], frozen[1], self.sizes, plain, first.get_device())
        inputs: list[Tensor] = []
        call = encode(split(args, inputs))
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in inputs + self.weights)
        if trains or needs_training_class:
            outputs = operator.forward(self._text(mode), call, inputs, self.weights)[0]
        elif frozen := self._frozen(mode):
            outputs = operator.run(frozen[0], call, _detached(inputs), [], frozen[1])
        else:
            outputs = operator.run(self._text(mode), call, _detached(inputs), _detached(self.weights), None)
        return list(outputs)

    def freeze(self, dtype: torch.dtype, earlier: "Layer | None" = None) -> None:
        """Packs the weights for `dtype`, and for what `earlier` served: into its memory, so that CUDA graphs follow."""
        self.weights = _detached(self.weights)
        self.packed = {}
        if not self.weights[0].is_cuda:
            return
        if earlier is not None and earlier.packed and earlier.weights[0].device == self.weights[0].device:
            for mode, (text, packed) in earlier.packed.items():
                self._pack(mode, packed if text == self._text(mode, self._shapes()) else None)
        lowers = dtype != torch.float64 and torch.is_autocast_enabled("cuda")
        self._frozen(self._mode(torch.get_autocast_dtype("cuda") if lowers else dtype))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"packed": None if self.packed is None else {}}

    def _mode(self, dtype: torch.dtype) -> str:
        precision = self.options.get("precision")
        if precision is None:
            switch = registry[self.name].tf32_switch
            precision = "tf32" if dtype == torch.float32 and switch and _allows_tf32(switch) else "fp32"
        return f"{dtype} {precision}"

    def _shapes(self) -> Tree:
        return [list(each.shape) for each in self.weights]

    def _settings(self, mode: str) -> Fields:
        element, precision = mode[len("torch.") :].split()
        return {"type": element, "options": {**self.options, "precision": precision}}

    def _text(self, mode: str, shapes: Tree = ()) -> str:
        text: str = encode({**self._settings(mode), "weights": self.template, "sizes": self.sizes, "shapes": shapes})
        return text

    def _frozen(self, mode: str) -> tuple[str, Tensor] | None:
        if self.packed is None:
            return None
        if (
            mode not in self.packed
            and not torch.compiler.is_compiling()
            and not torch.cuda.is_current_stream_capturing()
        ):
            self._pack(mode, None)
        return self.packed.get(mode)

    def _pack(self, mode: str, into: Tensor | None) -> None:
        assert self.packed is not None
        if not self.weights[0].is_cuda:
            raise ValueError(f"the weights of {self.name} are on {self.weights[0].device}, and its input on a GPU")
        text, settings = self._text(mode, self._shapes()), self._settings(mode)
        index = self.weights[0].get_device()
        weights = join(self.template, iter(self.weights))
        key = self.name, text, index
        with torch.inference_mode(False):
            if key not in _engines.pinned:
                made = _engines.create(index, self.name, settings["type"], False, weights, settings["options"])
                _engines.pinned.setdefault(key, made)
            packed = _engines.call(_native.pack, index, _engines.pinned[key], weights, into)
        torch.cuda.current_stream(index).synchronize()  # any stream may use it next
        self.packed[mode] = text, packed


def _detached(tensors: list[Tensor]) -> list[Tensor]:
    return [each.detach() if each.requires_grad else each for each in tensors]
