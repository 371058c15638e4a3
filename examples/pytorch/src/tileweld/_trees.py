"""Nested dicts and lists of tensors and constants, as a custom operator can take them: a JSON text and a flat list.

A template is such a tree with None in the place of each tensor.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

Tree = Any
Fields = dict[str, Tree]

_encoder = json.JSONEncoder(check_circular=False)


def split(tree: Tree, tensors: list[Tensor]) -> Tree:
    """Appends the tree's tensors to `tensors`, and returns its template. Fields that are None are left out."""
    if isinstance(tree, dict):
        return {name: split(value, tensors) for name, value in tree.items() if value is not None}
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return None
    if isinstance(tree, list | tuple):
        return [split(value, tensors) for value in tree]
    if tree is None:
        raise TypeError("a list holds None; expected a value in every place")
    return guard_scalar(tree) if torch.compiler.is_compiling() and not isinstance(tree, str) else tree


def join(template: Tree, tensors: Iterator[Any]) -> Tree:
    if template is None:
        return next(tensors)
    if isinstance(template, dict):
        return {name: join(value, tensors) for name, value in template.items()}
    if isinstance(template, list):
        return [join(value, tensors) for value in template]
    return template


def only_tensors(tree: Tree) -> Tree:
    """With None for each part that holds no tensor."""
    if isinstance(tree, dict):
        fields = {name: only_tensors(value) for name, value in tree.items()}
        return fields if any(value is not None for value in fields.values()) else None
    if isinstance(tree, list):
        entries = [only_tensors(value) for value in tree]
        return entries if any(value is not None for value in entries) else None
    return tree if isinstance(tree, Tensor) else None


def owners(template: Fields) -> list[str]:
    """The field that each tensor lies under."""

    def count(part: Tree) -> int:
        parts = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
        return 1 if part is None else sum(map(count, parts))

    return [name for name, part in template.items() for _ in range(count(part))]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def encode(template: Tree) -> str:
    return _encoder.encode(template)


@functools.lru_cache(maxsize=4096)
def decode(text: str) -> Tree:
    """The result is shared: do not change it."""
    return json.loads(text)
