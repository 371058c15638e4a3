"""Fused CUDA operators for genomics, protein, speech and control models, as PyTorch modules."""

from importlib.metadata import version

from tileweld import functional, nn
from tileweld._models import Report, accelerate, freeze
from tileweld.nn import odeint

__version__ = version("tileweld")
__all__ = ["Report", "accelerate", "freeze", "functional", "nn", "odeint"]
