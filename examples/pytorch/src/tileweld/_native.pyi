"""The C++ classes. Weights, options and arguments are nested dicts and lists, with the names of the C++ structs."""

from collections.abc import Callable
from typing import Any, NewType

from torch import Tensor, dtype

Engine = NewType("Engine", object)
_Allocate = Callable[[int], Tensor]

def create(
    allocate: _Allocate, stream: int, name: str, element: dtype, trains: bool, weights: Any, options: Any, /
) -> Engine: ...
def pack(allocate: _Allocate, stream: int, engine: Engine, weights: Any, into: Tensor | None, /) -> Tensor: ...
def run(allocate: _Allocate, stream: int, engine: Engine, packed: Tensor, args: Any, /) -> None: ...
def forward(allocate: _Allocate, stream: int, engine: Engine, weights: Any, args: Any, /) -> Tensor: ...
def backward(allocate: _Allocate, stream: int, engine: Engine, kept: Tensor, back: Any, /) -> bool: ...
