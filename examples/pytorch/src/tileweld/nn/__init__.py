"""Modules that take the place of PyTorch's and of other projects', with the same parameter names and results."""

from tileweld.nn.dilated_conv import DilatedConv, DilatedConvStack
from tileweld.nn.fft_conv import FFTConv
from tileweld.nn.flow import Flow, odeint
from tileweld.nn.gru import GRU
from tileweld.nn.hyena import Hyena
from tileweld.nn.hyena_mixer import HyenaMixer
from tileweld.nn.triangle import TriangleMultiplication
from tileweld.operators.triangle import triangle_multiplicative_update

__all__ = [
    "GRU",
    "DilatedConv",
    "DilatedConvStack",
    "FFTConv",
    "Flow",
    "Hyena",
    "HyenaMixer",
    "TriangleMultiplication",
    "odeint",
    "triangle_multiplicative_update",
]
