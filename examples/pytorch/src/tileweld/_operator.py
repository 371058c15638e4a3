"""The three custom operators that each of the library's operators becomes.

    tileweld::NAME(layer, call, inputs, weights, packed) -> outputs                  for inference
    tileweld::NAME_forward(layer, call, inputs, weights) -> outputs, kept            for training
    tileweld::NAME_backward(layer, call, inputs, weights, kept, d_outputs, wanted) -> the wanted gradients

`layer` is the text of the options and of the weights' template, and `call` that of the arguments' template.

`kept` holds the packed weights and what the forward pass saved. Its size is no formula that a compiler could follow, so
it is a tensor of one byte, on a storage that holds the rest. Whatever copies it, such as a hook that offloads saved
tensors, leaves that behind, and the backward pass then runs the forward pass again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tileweld import _engines, _native
from tileweld._trees import Fields, Tree, decode, join, only_tensors, owners

Allocate = Callable[..., Any]
"""allocate(like, shape, dtype=None, *, channels_last=False, zeros=False), for an output."""

_library = torch.library.Library("tileweld", "DEF")
_COMMON = "str layer, str call, Tensor[] inputs, Tensor[] weights"


def _allocate(
    outputs: list[Tensor],
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    channels_last: bool = False,
    zeros: bool = False,
) -> Tensor:
    if channels_last:
        strides = (shape[1] * shape[2], 1, shape[1])
        made = like.new_empty_strided(shape, strides, dtype=dtype)
    else:
        made = like.new_empty(*shape, dtype=dtype)  # PyTorch parses a torch.Size at half the speed
    outputs.append(made)
    return made.zero_() if zeros else made


def _unbroadcast(gradient: Tensor | None) -> Tensor | None:
    """That of a sum has strides of 0. It would take slower kernels than under a compiler, which copies it too."""
    return gradient.contiguous() if gradient is not None and 0 in gradient.stride() else gradient


def _whole(kept: Tensor) -> Tensor:
    return kept.as_strided([kept.untyped_storage().nbytes()], [1], 0)


class Operator:
    """What is particular to one operator. Weights, options and arguments have the names of the C++ structs."""

    name: ClassVar[str]
    activations: ClassVar[tuple[str, ...]]
    """The arguments that have the element type, which autocast lowers."""
    differentiable: ClassVar[tuple[str, ...]]
    """The arguments and outputs that have gradients."""
    options: ClassVar[tuple[str, ...]]
    tf32_switch: ClassVar[str | None] = None
    """Which of PyTorch's switches float follows: "matmul", "conv" or "rnn"."""

    def outputs(self, sizes: Tree, args: Fields, allocate: Allocate) -> Fields:
        raise NotImplementedError

    def plain(self, weights: Tree, options: Fields, args: Fields) -> list[Tensor]:
        """The same outputs from PyTorch's own operators."""
        raise NotImplementedError

    def options_for(self, args: Fields) -> Fields:
        """Defaults for the options that an unfrozen layer takes from its call."""
        return {}

    def prepare(self, args: Fields) -> Fields:
        """The arguments as C++ takes them."""
        return args

    def needs_training_class(self, sizes: Tree, args: Fields) -> bool:
        return False

    def __init__(self) -> None:
        schemas: dict[str, tuple[str, Callable[..., Any], Callable[..., Any]]] = {
            "": (", Tensor? packed) -> Tensor[]", self._run, self._fake_run),
            "_forward": (") -> (Tensor[], Tensor)", self._forward, self._fake_forward),
            "_backward": (
                ", Tensor kept, Tensor?[] d_outputs, bool[] wanted) -> Tensor[]",
                self._backward,
                self._fake_backward,
            ),
        }
        for suffix, (rest, real, fake) in schemas.items():
            _library.define(f"{self.name}{suffix}({_COMMON}{rest}", tags=(torch.Tag.pt2_compliant_tag,))
            _library.impl(self.name + suffix, real, "CUDA")
            torch.library.register_fake(f"tileweld::{self.name}{suffix}", fake, lib=_library)
        self.run, self.forward, self.backward = (getattr(torch.ops.tileweld, self.name + s).default for s in schemas)
        torch.library.register_autograd(self.forward, self._gradients, setup_context=self._keep, lib=_library)
        torch.library.register_autograd(self.backward, self._second_derivative, lib=_library)
        registry[self.name] = self

    def _add_outputs(self, sizes: Tree, args: Fields) -> list[Tensor]:
        """Makes a call's outputs, puts them among its arguments, and returns them."""
        outputs: list[Tensor] = []
        args.update(self.outputs(sizes, args, functools.partial(_allocate, outputs)))
        return outputs

    def _begin(self, layer: str, call: str, inputs: list[Tensor]) -> tuple[Fields, list[Tensor]]:
        args = join(decode(call), iter(inputs))
        return args, self._add_outputs(decode(layer)["sizes"], args)

    def run_frozen(self, layer: str, packed: Tensor, sizes: Tree, args: Fields, index: int) -> list[Tensor]:
        if (engine := _engines.pinned.get((self.name, layer, index))) is None:
            raise RuntimeError(f"the {self.name} layer was frozen for another GPU or in another process")
        outputs = self._add_outputs(sizes, args)
        _engines.call(_native.run, index, engine, packed, self.prepare(args))
        return outputs

    def _engine(self, layer: str, args: Fields, weights: list[Tensor], index: int, trains: bool) -> object:
        settings = decode(layer)
        defaults = self.options_for(args)

        def make() -> object:
            tree = join(settings["weights"], iter(weights))
            return _engines.create(index, self.name, settings["type"], trains, tree, defaults | settings["options"])

        return _engines.find((self.name, layer, index, trains, str(defaults), *(w.shape for w in weights)), make)

    def _run(
        self, layer: str, call: str, inputs: list[Tensor], weights: list[Tensor], packed: Tensor | None
    ) -> list[Tensor]:
        index = self._device_of(inputs[0])
        if packed is not None:
            return self.run_frozen(layer, packed, decode(layer)["sizes"], join(decode(call), iter(inputs)), index)
        args, outputs = self._begin(layer, call, inputs)
        engine = self._engine(layer, args, weights, index, trains=False)
        packed = _engines.call(_native.pack, index, engine, join(decode(layer)["weights"], iter(weights)), None)
        _engines.call(_native.run, index, engine, packed, self.prepare(args))
        return outputs

    def _forward(
        self, layer: str, call: str, inputs: list[Tensor], weights: list[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        args, outputs = self._begin(layer, call, inputs)
        index = self._device_of(inputs[0])
        engine = self._engine(layer, args, weights, index, trains=True)
        tree = join(decode(layer)["weights"], iter(weights))
        return outputs, _engines.call(_native.forward, index, engine, tree, self.prepare(args)).resize_(1)

    def _backward(
        self,
        layer: str,
        call: str,
        inputs: list[Tensor],
        weights: list[Tensor],
        kept: Tensor,
        d_outputs: list[Tensor | None],
        wanted: list[bool],
    ) -> list[Tensor]:
        settings = decode(layer)
        args = join(decode(call), iter(inputs))
        gradients = self._fake_backward(layer, call, inputs, weights, kept, d_outputs, wanted)
        made = iter(gradients)
        slots = (next(made) if is_wanted else None for is_wanted in wanted)
        absent = self._output_template(layer, args)
        flowing = join(decode(call), slots) | join(absent, map(_unbroadcast, d_outputs))
        back = {f"d_{name}": only_tensors(part) for name, part in flowing.items() if name in self.differentiable}
        back |= {"forward": self.prepare(args | absent), "d_weights": only_tensors(join(settings["weights"], slots))}
        index = self._device_of(inputs[0])
        engine = self._engine(layer, args, weights, index, trains=True)
        if not _engines.call(_native.backward, index, engine, _whole(kept), back):
            again = self._forward(layer, call, inputs, weights)[1]
            if not _engines.call(_native.backward, index, engine, _whole(again), back):
                raise RuntimeError(f"the two passes of {self.name} disagree on the size of what is saved")
        return gradients

    def _device_of(self, first: Tensor) -> int:
        if not first.is_cuda:
            raise ValueError(f"the input of {self.name} is on {first.device}, and another of its tensors on a GPU")
        return first.get_device()

    def _output_template(self, layer: str, args: Fields) -> Fields:
        return self.outputs(decode(layer)["sizes"], args, lambda *shape, **how: None)

    def _fake_run(self, layer: str, call: str, inputs: list[Tensor], *_: object) -> list[Tensor]:
        return self._begin(layer, call, inputs)[1]

    def _fake_forward(self, layer: str, call: str, inputs: list[Tensor], *_: object) -> tuple[list[Tensor], Tensor]:
        return self._begin(layer, call, inputs)[1], inputs[0].new_empty(1, dtype=torch.uint8)

    @staticmethod
    def _fake_backward(layer: str, call: str, inputs: list[Tensor], weights: list[Tensor], *rest: Any) -> list[Tensor]:
        return [torch.empty_like(each) for each, is_wanted in zip(inputs + weights, rest[-1], strict=True) if is_wanted]

    def _keep(self, ctx: Any, inputs: tuple[str, str, list[Tensor], list[Tensor]], output: Any) -> None:
        ctx.layer, ctx.call, tensors, weights = inputs
        outputs, kept = output
        for name, tensor in zip(owners(decode(ctx.call)), tensors, strict=True):
            if tensor.requires_grad and name not in self.differentiable:
                raise NotImplementedError(f"{self.name} has no gradient for {name}; detach it")
        names = owners(self._output_template(ctx.layer, join(decode(ctx.call), iter(tensors))))
        ctx.mark_non_differentiable(
            *(y for name, y in zip(names, outputs, strict=True) if name not in self.differentiable)
        )
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(kept, *tensors, *weights)

    def _gradients(self, ctx: Any, d_outputs: list[Tensor | None], _: None) -> tuple[Any, ...]:
        of_inputs, of_weights = ctx.needs_input_grad[2:]
        count = len(of_inputs)
        wanted = of_inputs + of_weights
        gradients: list[Tensor | None] = [None] * len(wanted)
        if any(each is not None for each in d_outputs):
            kept, *tensors = ctx.saved_tensors
            made = iter(self.backward(ctx.layer, ctx.call, tensors[:count], tensors[count:], kept, d_outputs, wanted))
            gradients = [next(made) if is_wanted else None for is_wanted in wanted]
        return None, None, gradients[:count], gradients[count:]

    def _second_derivative(self, *_: object) -> NoReturn:
        raise NotImplementedError(f"tileweld's {self.name} has no second derivative")


registry: dict[str, Operator] = {}
