"""The operators as functions of their inputs and weights, with the options of the C++ API under the same names."""

from tileweld._layer import Options
from tileweld.operators.dilated_conv import Block, Norm, Stage, dilated_conv, dilated_conv_stack
from tileweld.operators.fft_conv import fft_conv
from tileweld.operators.gru import gru
from tileweld.operators.hyena import HyenaState, Modes, hyena, hyena_mixer
from tileweld.operators.ode import Adaptive, FlowInputs, FlowLayer, Tableau, ode, ode_field
from tileweld.operators.triangle import triangle, triangle_multiplicative_update

__all__ = [
    "Adaptive",
    "Block",
    "FlowInputs",
    "FlowLayer",
    "HyenaState",
    "Modes",
    "Norm",
    "Options",
    "Stage",
    "Tableau",
    "dilated_conv",
    "dilated_conv_stack",
    "fft_conv",
    "gru",
    "hyena",
    "hyena_mixer",
    "ode",
    "ode_field",
    "triangle",
    "triangle_multiplicative_update",
]
