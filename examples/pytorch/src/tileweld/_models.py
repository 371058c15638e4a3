"""What is done to a whole model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import nn

from tileweld.nn import GRU, DilatedConvStack, Hyena, TriangleMultiplication
from tileweld.nn.base import Fused
from tileweld.nn.triangle import names_in
from tileweld.nn.wiring import LAYERS

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass
class Report:
    """By the modules' names, of which the model's own is empty."""

    swapped: dict[str, str] = field(default_factory=dict)
    """What each has become."""
    left: dict[str, str] = field(default_factory=dict)
    """Why each was not."""

    def __str__(self) -> str:
        lines = [f"swapped {name or 'the model'}: {what}" for name, what in self.swapped.items()]
        lines += [f"left {name or 'the model'}: {why}" for name, why in self.left.items()]
        return "\n".join(lines) or "no module is one that tileweld has an operator for"


def _convolutions(module: nn.Module) -> Fused:
    for name, each in module.named_modules():
        if not each._modules and not isinstance(each, LAYERS):
            raise ValueError(f"{name} is {type(each).__name__}, which no stack of convolutions has")
    made = DilatedConvStack.from_torch(module)
    first, *rest = made.wires
    if not rest and (first.norm, first.before, first.after, first.residual) == (None, "none", "none", None):
        raise ValueError("a convolution alone has nothing to fuse")
    return made


def _converter(module: nn.Module) -> Callable[[nn.Module], Fused] | None:
    if isinstance(module, nn.GRU):
        return GRU.from_torch
    if names_in(module):
        return TriangleMultiplication.from_torch
    if "filter_fn" in module._modules and "short_filter" in module._modules:
        return Hyena.from_torch
    is_called = type(module).forward is not nn.Module.forward
    return _convolutions if is_called and any(isinstance(each, nn.Conv1d) for each in _descendants(module)) else None


def _descendants(module: nn.Module) -> list[nn.Module]:
    return list(module.modules())[1:]


def _check_members(module: nn.Module, fused: Fused) -> None:
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))
    lost = [name for kind in own for name in vars(kind) if not name.startswith("_") and not hasattr(fused, name)]
    if lost:
        raise ValueError(f"it would lose {', '.join(lost)}")


def accelerate(model: nn.Module) -> Report:
    """Turns the modules that an operator can stand for into tileweld's, in place. The model may be one itself.

    Parameters, their names and the modules' identities stay, so optimizers and checkpoints go on working.
    """
    report = Report()
    seen: set[nn.Module] = set()

    def visit(name: str, module: nn.Module) -> None:
        if isinstance(module, Fused) or module in seen:
            return
        seen.add(module)
        if convert := _converter(module):
            try:
                fused = convert(module)
                _check_members(module, fused)
            except ValueError as failure:
                report.left[name] = str(failure)
            else:
                report.swapped[name] = f"{type(module).__name__} -> {type(fused).__name__}"
                module.__class__, module.__dict__ = type(fused), fused.__dict__
                return
        elif isinstance(module, nn.RNNBase | nn.GRUCell):
            report.left[name] = f"there is no operator for {type(module).__name__}"
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}" if name else child_name, child)

    visit("", model)
    return report


def freeze(model: _Model) -> _Model:
    """For serving: puts the model in evaluation mode, and has tileweld's modules pack their weights once.

    Their parameters stop requiring gradients. `load_state_dict` and `to` pack them again, and `train()` undoes it all.
    After any other change to the weights, freeze again.
    """

    def visit(module: nn.Module) -> None:
        if isinstance(module, Fused):
            return module.freeze()
        for child in module.children():
            visit(child)

    visit(model.eval())
    return model
