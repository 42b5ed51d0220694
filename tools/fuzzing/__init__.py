"""Fuzz targets. Each takes bytes, and may only return or raise one of the errors that it names.

A wrong checksum would reject every mutation at once, so targets add the right one themselves.
"""

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple


class Target(NamedTuple):
    parse: Callable[[bytes], object]
    refusals: tuple[type[Exception], ...]
    seeds: list[bytes]  # Valid inputs.

    def __call__(self, data):
        try:
            self.parse(data)
        except self.refusals as refusal:
            assert str(refusal), "a refusal must say why"


def targets():
    names = "stored", "keys", "images", "inputs", "calls"
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {name: target for module in modules for name, target in module.TARGETS.items()}
