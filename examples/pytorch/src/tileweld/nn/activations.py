"""Which of the operators' activations a PyTorch module is."""

from torch import nn

from tileweld.nn.base import is_plainly
from tileweld.operators.common import Activation

_PLAIN: dict[type[nn.Module], Activation] = {
    nn.Identity: "none",
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.SELU: "selu",
}

KINDS = (*_PLAIN, nn.LeakyReLU, nn.GELU, nn.ELU, nn.Softplus)


def activation_of(module: nn.Module) -> Activation:
    if is_plainly(module, *KINDS):
        if isinstance(module, nn.LeakyReLU):
            return "leaky_relu", module.negative_slope
        if isinstance(module, nn.GELU):
            return "gelu" if module.approximate == "none" else "gelu_tanh"
        if isinstance(module, nn.ELU) and module.alpha == 1:
            return "elu"
        if isinstance(module, nn.Softplus) and module.beta == 1 and module.threshold >= 20:
            return "softplus"
        if type(module) in _PLAIN:
            return _PLAIN[type(module)]
    raise ValueError(f"no operator has the activation {module}")
