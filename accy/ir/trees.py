"""Nested tuples, lists and dicts, taken apart into leaves and put back together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from accy import limits
from accy.errors import AccyError

Key: TypeAlias = str | int


@dataclass(frozen=True)
class Tree:
    """The form of a nested value. A dict's keys keep their order; a sequence's count up from 0."""

    kind: Literal["leaf", "none", "tuple", "list", "dict"] = "leaf"
    keys: tuple[Key, ...] = ()
    children: tuple[Tree, ...] = ()

    @staticmethod
    def of(value: object, depth: int = 0) -> Tree:
        limits.check("levels of nesting", depth, limits.NESTING)
        if isinstance(value, dict):
            for key in value:
                if type(key) not in (str, int):
                    raise AccyError("bad_structure", f"the key {key!r} is not a string or an int")
            return Tree("dict", tuple(value), tuple(Tree.of(v, depth + 1) for v in value.values()))
        if isinstance(value, tuple | list):
            children = tuple(Tree.of(item, depth + 1) for item in value)
            return Tree(
                "list" if isinstance(value, list) else "tuple", tuple(range(len(value))), children
            )
        return Tree("none" if value is None else "leaf")

    def paths(self) -> list[tuple[Key, ...]]:
        """The keys that lead to each leaf."""
        if self.kind == "leaf":
            return [()]
        pairs = zip(self.keys, self.children, strict=True)
        return [(key, *path) for key, child in pairs for path in child.paths()]

    def leaves(self, value: Any, what: str = "the value") -> list[Any]:
        """The leaves of `value`, which has this form but may order a dict's keys differently."""
        if self.kind == "leaf":
            return [value]
        if self.kind == "dict":
            if isinstance(value, Mapping):
                value = dict(value)
            elif self.keys and set(self.keys) <= getattr(value, "__dict__", {}).keys():
                value = {key: vars(value)[key] for key in self.keys}  # such as a key-value cache
            fits = isinstance(value, dict) and value.keys() == set(self.keys)
            form = f"a dict with the keys {list(self.keys)}"
        elif self.kind == "none":
            fits, form = value is None, "None"
        else:
            fits = isinstance(value, tuple | list) and len(value) == len(self.keys)
            form = f"a {self.kind} of {len(self.keys)}"
        if not fits:
            raise AccyError("bad_structure", f"{what} must be {form}")
        pairs = zip(self.keys, self.children, strict=True)
        return [
            leaf for key, child in pairs for leaf in child.leaves(value[key], f"{what}[{key!r}]")
        ]

    def build(self, leaves: Sequence[Any]) -> Any:
        """A value of this form."""
        return self._build(iter(leaves))

    def _build(self, leaves: Iterator[Any]) -> Any:
        if self.kind in ("leaf", "none"):
            return next(leaves) if self.kind == "leaf" else None
        items = [child._build(leaves) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items, strict=True))
        return tuple(items) if self.kind == "tuple" else items


def flatten(value: object) -> tuple[list[Any], Tree]:
    tree = Tree.of(value)
    return tree.leaves(value), tree
