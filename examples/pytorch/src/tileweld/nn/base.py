"""What all modules share: freezing, and taking the place of another module."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from tileweld._layer import Layer, Options

_Own = TypeVar("_Own", bound="Fused")


class Fused(nn.Module):
    """`options` may be changed at any time but while the module is frozen."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._begin(options)

    def _begin(self, options: Options) -> None:
        self.options = options
        self._frozen: Layer | None = None
        self._trainable: list[str] = []
        self.register_load_state_dict_post_hook(_refresh)  # type: ignore[no-untyped-call]

    def _layer(self) -> Layer:
        """From the weights as they are now."""
        raise NotImplementedError

    def _lasting_layer(self) -> Layer | None:
        """One that serves every call, if there is such."""
        return self._layer()

    def freeze(self) -> None:
        """See `tileweld.freeze`."""
        self.eval()
        self._trainable += [name for name, each in self.named_parameters() if each.requires_grad]
        self.requires_grad_(False)
        self._pack()

    def train(self: _Own, mode: bool = True) -> _Own:
        if mode:
            for name in self._trainable:
                self.get_parameter(name).requires_grad_()
            self._frozen, self._trainable = None, []
        return super().train(mode)

    def _pack(self) -> None:
        with torch.no_grad():
            layer = self._lasting_layer()
            if layer is not None:
                layer.freeze(next(self.parameters(), layer.weights[0]).dtype, self._frozen)
        self._frozen = layer

    def _apply(self: _Own, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Own:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        _refresh(self)
        return self

    @classmethod
    def _adopt(cls: type[_Own], module: nn.Module, options: Options, without: Iterable[str] = ()) -> _Own:
        """With the module's own parameters, children, hooks and attributes, under their names."""
        for name, child in module.named_modules():
            if name and (
                child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks
            ):
                raise ValueError(f"{name} has hooks, which a fused operator would not call")
        own = vars(module)
        if type_before_parametrizations(module) is not type(module) or "forward" in own or "options" in own:
            raise ValueError("it is parametrized, or has a forward or options of its own as an attribute")
        made = cls.__new__(cls)
        containers = (dict, set)
        vars(made).update(
            {k: copy.copy(v) if isinstance(v, containers) else v for k, v in own.items() if k not in without}
        )
        made._begin(options)
        return made


def _refresh(module: Fused, *_: object) -> None:
    if module._frozen is not None:
        module._pack()


def child_of(module: nn.Module, name: str, kind: type[nn.Module]) -> Any:
    """A subclass would not do: its own forward is not called."""
    child = getattr(module, name, None)
    if not isinstance(child, nn.Module) or not is_plainly(child, kind):
        raise ValueError(f"{name} is {type(child).__name__}; expected {kind.__name__}")
    return child


def is_plainly(module: nn.Module, *kinds: type[nn.Module]) -> bool:
    return type_before_parametrizations(module) in kinds and "forward" not in vars(module)


def pair_of(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.weight, layer.bias


def check_agreement(module: nn.Module, convert: Callable[[nn.Module], nn.Module], *shapes: tuple[int, ...]) -> None:
    """Names do not prove what another project's forward does. So a copy, with random weights, is run both ways."""
    tolerance = 1e-3
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
    ):
        torch.default_generator.manual_seed(0)
        try:
            original = copy.deepcopy(module).to_empty(device="cpu").float().eval()
            for tensor in (*original.parameters(), *original.buffers()):
                if tensor.dim() > 1:
                    tensor.normal_(0, max(tensor[0].numel(), 1) ** -0.5)
                elif tensor.is_floating_point():
                    tensor.uniform_(0.5, 1)
            inputs = [torch.randn(shape, device="cpu") for shape in shapes]
            given = [each.clone() for each in inputs]
            want, got = original(*given), convert(original)(*inputs)
        except Exception as failure:
            raise ValueError(f"its results could not be checked on the CPU: {failure}") from failure
    if not all(map(torch.equal, given, inputs)):
        raise ValueError("it changes its input")
    if not isinstance(want, Tensor) or want.shape != got.shape or not (got - want).norm() <= tolerance * want.norm():
        raise ValueError("it computes something else than the fused operator")
