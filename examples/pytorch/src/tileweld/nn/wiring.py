"""Reads a module's forward as the stages of a stack of convolutions, however it is written."""

import copy
import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional as F

from tileweld.nn.activations import KINDS, activation_of
from tileweld.nn.base import is_plainly
from tileweld.operators.common import Activation
from tileweld.operators.dilated_conv import Source

LAYERS = (nn.Conv1d, nn.BatchNorm1d, nn.ConstantPad1d, nn.ZeroPad1d, nn.Dropout, *KINDS)


def _padding(pad: Any, mode: str = "constant", value: float | None = None) -> nn.Module:
    return nn.ConstantPad1d(pad, value or 0) if mode == "constant" else nn.Module()


# Each is its module, whose constructor takes the function's further arguments.
_FUNCTIONS: dict[object, Any] = {
    **dict.fromkeys((F.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
    F.leaky_relu: nn.LeakyReLU,
    F.gelu: nn.GELU,
    F.silu: nn.SiLU,
    F.elu: nn.ELU,
    F.selu: nn.SELU,
    F.softplus: nn.Softplus,
    F.pad: _padding,
}


class Wire(NamedTuple):
    """One stage, by the names of its layers."""

    conv: str
    norm: str | None
    padding: tuple[int, int]
    before: Activation
    after: Activation
    last: Activation
    input: Source
    residual: Source | None


def padding_of(conv: nn.Conv1d) -> tuple[int, int]:
    if conv.stride != (1,) or conv.groups != 1 or conv.padding_mode != "zeros":
        raise ValueError(f"{conv} has a stride, groups or a padding other than zeros")
    reach = conv.dilation[0] * (conv.kernel_size[0] - 1)
    if isinstance(conv.padding, str):
        return (reach // 2, reach - reach // 2) if conv.padding == "same" else (0, 0)
    return conv.padding[0], conv.padding[0]


class _Reader:
    """Walks back from the result. A stage takes in a node only if nothing else reads that."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.wires: list[Wire] = []
        self.sources: dict[fx.Node, Source] = {}
        try:
            nodes = list(fx.Tracer().trace(root).nodes)
        except Exception as failure:
            raise ValueError(f"its forward cannot be traced: {failure}") from failure
        for node in nodes:
            layer = self.layer(node)
            if isinstance(layer, nn.Identity) or (isinstance(layer, nn.Dropout) and layer.p == 0):
                node.replace_all_uses_with(node.args[0])
                node.graph.erase_node(node)
        nodes = list(nodes[0].graph.nodes)
        if sum(node.op == "placeholder" for node in nodes) != 1 or not all(node.users for node in nodes[:-1]):
            raise ValueError("its forward takes more than one argument, or has a step whose result it does not use")
        self.order = {node: index for index, node in enumerate(nodes)}
        if self.source(nodes[-1].args[0]) == "stack_input":
            raise ValueError("its forward has no convolution")

    def layer(self, node: Any) -> nn.Module | None:
        if not isinstance(node, fx.Node) or not node.args or node.all_input_nodes != [node.args[0]]:
            return None
        if node.op == "call_module":
            found = self.root.get_submodule(str(node.target))
            return found if is_plainly(found, *LAYERS) else None
        return _FUNCTIONS[node.target](*node.args[1:], **node.kwargs) if node.target in _FUNCTIONS else None

    def take(self, node: Any, *kinds: type[nn.Module], shared: bool = False) -> tuple[Any, Any]:
        """The node's layer and its input if it is of those kinds; otherwise None and the node."""
        layer = self.layer(node)
        return (layer, node.args[0]) if isinstance(layer, kinds) and (shared or len(node.users) == 1) else (None, node)

    def is_branch(self, node: Any) -> bool:
        return self.take(self.take(node, *KINDS)[1], nn.Conv1d)[0] is not None

    def source(self, end: Any) -> Source:
        if not isinstance(end, fx.Node):
            raise ValueError(f"it returns or adds {end}; expected a tensor")
        if end.op == "placeholder":
            return "stack_input"
        if end not in self.sources:
            self.wires.append(self.wire(end))
            self.sources[end] = len(self.wires) - 1
        return self.sources[end]

    def wire(self, end: fx.Node) -> Wire:
        after, node = self.take(end, *KINDS, shared=True)
        last, residual = None, None
        if node.target in (operator.add, torch.add) and not node.kwargs and (node is end or len(node.users) == 1):
            branches = [each for each in node.args if self.is_branch(each)]
            if not branches or node.args[0] is node.args[1]:
                raise ValueError(f"{node.name} adds no convolution's result, or one that is used again")
            branch = max(branches, key=self.order.__getitem__)
            last, residual = after, self.source(node.args[node.args[0] is branch])
            after, node = self.take(branch, *KINDS)
        conv, rest = self.take(node, nn.Conv1d, shared=node is end)
        if conv is None:
            name = node.target if node.op == "call_module" else node.name
            raise ValueError(f"{name} has no place in BatchNorm1d, activation, padding, Conv1d, activation, residual")
        left, right = padding_of(conv)
        pad, rest = self.take(rest, nn.ConstantPad1d)
        if pad is not None:
            if pad.value != 0 or len(pad.padding) != 2 or min(pad.padding) < 0:
                raise ValueError(f"{pad} does more than add zeros")
            left, right = left + pad.padding[0], right + pad.padding[1]
        before, normed = self.take(rest, *KINDS)
        norm, rest = self.take(normed, nn.BatchNorm1d)
        before, after, last = ("none" if each is None else activation_of(each) for each in (before, after, last))
        norm_name = None if norm is None else normed.target
        return Wire(node.target, norm_name, (left, right), before, after, last, self.source(rest), residual)


def wires_of(module: nn.Module) -> list[Wire]:
    """Tracing runs the forward, so it is given a copy, in both of its modes."""
    twin = copy.deepcopy(module)
    wires = _Reader(twin.train()).wires
    if wires != _Reader(twin.eval()).wires:
        raise ValueError("its forward differs between training and evaluation")
    if any(isinstance(value, fx.Proxy) for each in twin.modules() for value in vars(each).values()):
        raise ValueError("its forward keeps a result in an attribute")

    def channels(source: Source) -> int:
        if isinstance(source, int):
            return int(module.get_submodule(wires[source].conv).out_channels)  # type: ignore[arg-type]
        return int(module.get_submodule(wires[0].conv).in_channels)  # type: ignore[arg-type]

    if any(wire.residual is not None and channels(wire.residual) != channels(i) for i, wire in enumerate(wires)):
        raise ValueError("a residual is broadcast over the channels")
    return wires
