from typing import Any, Literal

from torch import Tensor, nn
from typing_extensions import Unpack

from tileweld._layer import Layer, Options
from tileweld.nn.base import Fused, check_agreement, pair_of
from tileweld.operators.triangle import halves, run_triangle, triangle_layer

Names = Literal["openfold", "openfold_fused", "boltz"]

# In the order of the operator's weights. A fused layer holds those of a and of b.
_CHILDREN: dict[Names, tuple[str, ...]] = {
    "openfold": (
        *("layer_norm_in", "linear_a_p", "linear_a_g", "linear_b_p", "linear_b_g"),
        *("layer_norm_out", "linear_z", "linear_g"),
    ),
    "openfold_fused": ("layer_norm_in", "linear_ab_p", "linear_ab_g", "layer_norm_out", "linear_z", "linear_g"),
    "boltz": ("norm_in", "p_in", "g_in", "norm_out", "p_out", "g_out"),
}


def names_in(module: nn.Module) -> Names | None:
    for names, children in _CHILDREN.items():
        if all(child in module._modules for child in children):
            return names
    return None


class TriangleMultiplication(Fused):
    """OpenFold's or Boltz's triangle multiplicative update, with the parameters' `names` of either.

    As there, a new module's gates start open and its result at zero.
    """

    def __init__(
        self,
        c_z: int = 128,
        c_hidden: int | None = None,
        outgoing: bool = True,
        *,
        names: Names = "openfold",
        **options: Unpack[Options],
    ) -> None:
        super().__init__(options)
        if names not in _CHILDREN:
            raise ValueError(f"names is {names}; expected one of {', '.join(_CHILDREN)}")
        self.outgoing, self.names = outgoing, names
        hidden = c_hidden or c_z

        def linear(inputs: int, outputs: int, deviation: float, bias: float) -> nn.Linear:
            made = nn.Linear(inputs, outputs, bias=names != "boltz")
            nn.init.normal_(made.weight, std=deviation)
            if names != "boltz":
                nn.init.constant_(made.bias, bias)
            return made

        widths = [hidden, hidden] if names == "openfold" else [2 * hidden]
        sides = [each for width in widths for each in (linear(c_z, width, c_z**-0.5, 0), linear(c_z, width, 0, 1))]
        layers = nn.LayerNorm(c_z), *sides, nn.LayerNorm(hidden), linear(hidden, c_z, 0, 0), linear(c_z, c_z, 0, 1)
        for name, layer in zip(_CHILDREN[names], layers, strict=True):
            self.add_module(name, layer)

    @classmethod
    def from_torch(cls, module: nn.Module, **options: Unpack[Options]) -> "TriangleMultiplication":
        """The direction is that of the module's results."""
        names = names_in(module)
        if names is None:
            raise ValueError("its layers have neither OpenFold's names nor Boltz's")
        if any(isinstance(each, nn.Dropout) and each.p > 0 for each in module.modules()):
            raise ValueError("it has dropout")

        def convert(source: nn.Module, outgoing: bool) -> "TriangleMultiplication":
            made = cls._adopt(source, options)
            made.outgoing, made.names = outgoing, names
            return made

        convert(module, True)._layer()
        shapes = (2, 5, 5, getattr(module, _CHILDREN[names][-1]).weight.shape[1]), (2, 5, 5)
        try:
            check_agreement(module, lambda source: convert(source, True), *shapes)
        except ValueError:
            check_agreement(module, lambda source: convert(source, False), *shapes)
            return convert(module, False)
        return convert(module, True)

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = None,
        *,
        use_kernels: bool = False,
        use_cuequivariance_multiplicative_update: bool = False,
    ) -> Tensor:
        """The update of z, [..., N, N, C]. With both of OpenFold's flags for that, it is added to z in place.

        The other arguments only pick among the originals' implementations.
        """
        layer = self._frozen or self._layer()
        if inplace_safe and _add_with_inplace:
            return z.copy_(run_triangle(layer, z, mask, z))
        return run_triangle(layer, z, mask)

    def extra_repr(self) -> str:
        return "outgoing" if self.outgoing else "incoming"

    def _layer(self) -> Layer:
        children: list[Any] = [getattr(self, name) for name in _CHILDREN[self.names]]
        if children[0].eps != children[-3].eps:
            raise ValueError(f"its norms have the epsilons {children[0].eps} and {children[-3].eps}; expected one")
        pairs: list[Any] = [pair_of(each) for each in children]
        if self.names != "openfold":
            (proj_a, proj_b), (gate_a, gate_b) = halves(pairs[1]), halves(pairs[2])
            pairs = [pairs[0], proj_a, gate_a, proj_b, gate_b, *pairs[3:]]
        direction = "outgoing" if self.outgoing else "incoming"
        return triangle_layer(tuple(pairs), {"direction": direction, "epsilon": children[0].eps, **self.options})
