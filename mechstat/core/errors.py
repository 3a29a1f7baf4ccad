"""The one exception that bad input raises, and the checks that raise it."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral


class MechstatError(Exception):
    """Bad input. The message names the cause and the way out."""


class Unavailable(MechstatError):
    """The task or the model lacks something that an analysis needs. The report skips that analysis."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise MechstatError(message)


def unknown(kind: str, name: object, choices: Iterable[str]) -> MechstatError:
    """The error for a wrong name: the nearest valid one, then all of them."""
    choices = list(choices)
    if not choices:
        return MechstatError(f"Unknown {kind} {name!r}: there are none to choose from.")
    nearest = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return MechstatError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def choose(kind: str, name: object, choices: Iterable[str]) -> str:
    """The choice that `name` spells, in any letter case."""
    choices = list(choices)
    if isinstance(name, str):
        matches = [name] if name in choices else [c for c in choices if c.lower() == name.lower()]
        if len(matches) == 1:
            return matches[0]
    raise unknown(kind, name, choices)


def whole_number(name: str, value: object, minimum: int = 0) -> int:
    """`value` as an int. A whole float such as 1e4 counts; a bool does not."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise MechstatError(f"{name} must be a whole number, at least {minimum}, not {value!r}.")
    return int(value)
