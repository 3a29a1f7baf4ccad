"""Reading arguments that users may spell in several ways."""

from collections.abc import Iterable
from typing import Any


def is_several(argument: object) -> bool:
    return isinstance(argument, Iterable) and not isinstance(argument, str)


def as_list(argument: Any) -> list[Any]:
    """For an argument that takes nothing, one thing or several."""
    if argument is None:
        return []
    return list(argument) if is_several(argument) else [argument]
