"""Calls into C++, on PyTorch's device, stream and allocator.

An engine is a C++ object for one operator, shape and set of options. It holds no device memory, so all layers of one
kind share it, and PyTorch sees every byte that a call uses.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from tileweld import _native
from tileweld._trees import Fields, Tree

_Result = TypeVar("_Result")
_RECENT_ENGINES = 256

_recent: OrderedDict[Hashable, Any] = OrderedDict()
pinned: dict[Hashable, Any] = {}
"""Engines that a CUDA graph or a frozen layer relies on."""


@functools.cache
def _allocator(index: int) -> Callable[[int], Tensor]:
    return torch.empty(0, dtype=torch.uint8, device=torch.device("cuda", index)).new_empty


def call(function: Callable[..., _Result], index: int, *arguments: object) -> _Result:
    """Calls a function of `_native` on GPU `index`."""
    if index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return call(function, index, *arguments)
    return function(_allocator(index), torch._C._cuda_getCurrentRawStream(index), *arguments)


def create(index: int, name: str, element: str, trains: bool, weights: Tree, options: Fields) -> object:
    return call(_native.create, index, name, getattr(torch, element), trains, weights, options)


def find(key: Hashable, make: Callable[[], object]) -> object:
    engine = pinned.get(key) or _recent.pop(key, None) or make()
    if key in pinned or torch.cuda.is_current_stream_capturing():
        return pinned.setdefault(key, engine)
    _recent[key] = engine
    if len(_recent) > _RECENT_ENGINES:
        _recent.popitem(last=False)
    return engine
