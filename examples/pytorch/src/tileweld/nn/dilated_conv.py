from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from typing_extensions import Self, Unpack

from tileweld._layer import Layer, Options
from tileweld.nn.activations import activation_of
from tileweld.nn.base import Fused, check_agreement
from tileweld.nn.wiring import Wire, padding_of, wires_of
from tileweld.operators.dilated_conv import Block, Norm, Padding, Source, Stage, run_stack, stack_layer


class _Wired(Fused):
    """Stages over its own layers, wherever among its children those are."""

    wires: list[Wire]

    @classmethod
    def from_torch(cls, module: nn.Module, **options: Unpack[Options]) -> Self:
        """Of any module whose forward has only BatchNorm1d, activations, zero padding, Conv1d and residual sums."""

        def convert(source: nn.Module) -> "_Wired":
            twin = cls._adopt(source, options)
            twin.wires = made.wires
            return twin

        made = cls._adopt(module, options)
        made.wires = wires_of(module)
        convs = [made._at(wire.conv) for wire in made.wires]
        length = 8 + sum(conv.dilation[0] * (conv.kernel_size[0] - 1) for conv in convs)
        check_agreement(module, convert, (1, convs[0].in_channels, length))
        return made

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Of [batch, channels, length], or one sample. With `lengths`, each sample gets what it would alone."""
        if x.dim() == 2:
            return self.forward(x[None], lengths)[0]
        if self._frozen is not None:
            return run_stack(self._frozen, (), x, lengths)[0]
        for wire in self.wires:
            if wire.norm is not None and self._measures(norm := self._at(wire.norm)):
                if x.shape[0] * x.shape[2] == 1:
                    raise ValueError("a batch norm that trains needs more than one value in each channel")
                if norm.training and norm.track_running_stats:
                    norm.num_batches_tracked.add_(1)
        stages = self._stages()
        return run_stack(stack_layer(stages, {**self.options}), [stage.block for stage in stages], x, lengths)[0]

    def _at(self, path: str) -> Any:
        found: Any = self
        for name in path.split("."):
            found = found._modules[name]
        return found

    @staticmethod
    def _measures(norm: nn.BatchNorm1d) -> bool:
        return norm.training or norm.running_mean is None

    def _block(self, wire: Wire) -> Block:
        conv = self._at(wire.conv)
        rest = conv.dilation[0], wire.padding, wire.before, wire.after, wire.last
        if wire.norm is None:
            return Block(conv.weight, conv.bias, None, None, *rest)
        norm = self._at(wire.norm)
        tracks = norm.track_running_stats or not norm.training
        own = Norm(norm.weight, norm.bias, norm.running_mean if tracks else None, norm.running_var if tracks else None)
        averages = norm.momentum is None and norm.training and tracks
        momentum = 1 / norm.num_batches_tracked.double() if averages else norm.momentum or 0.0
        return Block(conv.weight, conv.bias, own, None, *rest, norm.eps, self._measures(norm), momentum)

    def _stages(self) -> list[Stage]:
        last = len(self.wires) - 1
        return [Stage(self._block(w), w.input, w.residual, 0 if i == last else None) for i, w in enumerate(self.wires)]

    def _layer(self) -> Layer:
        return stack_layer(self._stages(), {**self.options})


class DilatedConv(_Wired):
    """conv(activation(norm(x))) + x, with the children `norm`, a BatchNorm1d, and `conv`, a Conv1d.

    `activation` is ReLU unless it is given. There is a residual by default where the channels stay the same.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        dilation: int = 1,
        padding: Padding = "same",
        *,
        activation: nn.Module | None = None,
        norm: bool = True,
        bias: bool = True,
        residual: bool | None = None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        if norm:
            self.norm = nn.BatchNorm1d(in_channels, eps, momentum)
        named = padding if isinstance(padding, str) and padding != "causal" else "valid"
        self.conv = nn.Conv1d(in_channels, out_channels, kernel_size, dilation=dilation, padding=named, bias=bias)
        if isinstance(padding, str):
            padding = (dilation * (kernel_size - 1), 0) if padding == "causal" else padding_of(self.conv)
        adds = in_channels == out_channels if residual is None else residual
        before = activation_of(activation or nn.ReLU())
        source: Source = "stack_input"
        self.wires = [
            Wire("conv", "norm" if norm else None, padding, before, "none", "none", source, source if adds else None)
        ]


class DilatedConvStack(_Wired):
    """Blocks or stacks, one after the other as one operator. With `residual`, the input is added to the result."""

    def __init__(self, *blocks: _Wired, residual: bool = False, **options: Unpack[Options]) -> None:
        super().__init__(options)
        self.wires = []
        for index, block in enumerate(blocks):
            if not isinstance(block, _Wired):
                raise TypeError(f"block {index} is {type(block).__name__}; expected DilatedConv or DilatedConvStack")
            self.add_module(str(index), block)
            self.wires += [_moved(wire, f"{index}.", len(self.wires)) for wire in block.wires]
        if not self.wires or (residual and (self.wires[-1].residual is not None or self.wires[-1].last != "none")):
            raise ValueError("expected at least one block, and with residual a last one that has none of its own")
        if residual:
            self.wires[-1] = self.wires[-1]._replace(residual="stack_input")

    def __getitem__(self, index: int | slice) -> nn.Module:
        """Its children, as those of the Sequential whose place it may have taken."""
        return nn.Sequential(OrderedDict(self._modules))[index]  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[nn.Module | None]:
        return iter(self._modules.values())

    def __len__(self) -> int:
        return len(self._modules)


def _moved(wire: Wire, prefix: str, first: int) -> Wire:
    """As a stage of a stack in which its block starts at stage `first`."""

    def source(own: Source) -> Source:
        return own + first if isinstance(own, int) else first - 1 if first > 0 else own

    residual = None if wire.residual is None else source(wire.residual)
    norm = wire.norm and prefix + wire.norm
    return wire._replace(conv=prefix + wire.conv, norm=norm, input=source(wire.input), residual=residual)
