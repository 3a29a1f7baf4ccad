"""The closed list of functions: what each takes, how wide its result is, and how torch computes it.

None of them looks across positions, and none solves, inverts, sorts or accumulates.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechstat.core.errors import MechstatError, require
from mechstat.programs.nodes import Call, Node, Varies

#: A number is a vector of width 1. An axis along which nothing varies may have size 1.
Value = Float[Tensor, "#episode #position width"]
#: Takes a call's arguments and indices. It gives the result's width, or says what is wrong.
WidthRule = Callable[[Sequence[Node], Sequence[int]], int]

MAX_WIDTH = 2**16
#: Of what stands for a table with this many rows and columns.
MAX_SQUARE = 2**12


@dataclass(frozen=True)
class Function:
    #: How a call is written, for messages.
    usage: str
    width: WidthRule
    #: Takes the arguments' values, then the indices. None for a function of the positions, which a run supplies.
    compute: Callable[..., Value] | None
    #: None for one or more.
    n_arguments: int | None = 1
    n_indices: int = 0


def described(width: int) -> str:
    return "a number" if width == 1 else f"a vector of {width}"


def _same_width(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    return arguments[0].width


def _a_number(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    return 1


def _like_a_sum(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    """A constant may stand for all coordinates. A number that varies is far more often a slip."""
    narrow, wide = sorted(arguments, key=lambda node: node.width)
    if narrow.width == wide.width or (narrow.width == 1 and narrow.varies == Varies.NEVER):
        return wide.width
    advice = " To mean every coordinate, multiply the number by a list of ones." if narrow.width == 1 else ""
    raise MechstatError(f"This combines {described(wide.width)} with {described(narrow.width)}.{advice}")


def _like_a_product(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    narrow, wide = sorted(node.width for node in arguments)
    require(narrow in (1, wide), f"This combines {described(wide)} with {described(narrow)}.")
    return wide


def _of_dot(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    a, b = (node.width for node in arguments)
    require(a == b, f"dot needs two vectors of one width, and has {described(a)} and {described(b)}.")
    return 1


def _of_outer(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    return arguments[0].width * arguments[1].width


def _of_join(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    return sum(node.width for node in arguments)


def _of_part(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    (start, stop), width = indices, arguments[0].width
    require(0 <= start < stop <= width, f"Pick one or more of the coordinates 0 to {width - 1}, and no others.")
    return stop - start


def _of_table(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    key, *rows = arguments
    require(len(rows) == key.width, f"A table for {described(key.width)} needs {key.width} rows, not {len(rows)}.")
    require(all(row.varies == Varies.NEVER for row in rows), "A table holds only constants.")
    require(len({row.width for row in rows}) == 1, "The rows of a table must be equally long.")
    return rows[0].width


def _of_band(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    vector, weights = arguments
    require(weights.varies == Varies.NEVER, "A band holds only constants.")
    require(weights.width % 2, "A band needs an odd count of weights, with the diagonal's in the middle.")
    require(weights.width < 2 * vector.width, f"This band is too wide for {described(vector.width)}.")
    return vector.width


def _of_fading_band(arguments: Sequence[Node], indices: Sequence[int]) -> int:
    vector, reach = arguments
    require(reach.varies == Varies.NEVER and reach.width == 1, "The reach of a band is one constant.")
    require(vector.width <= MAX_SQUARE, f"This takes a vector of at most {MAX_SQUARE:,}.")
    return vector.width


def join(*parts: Value) -> Value:
    if len(parts) == 1:
        return parts[0]
    shape = [max(sizes) for sizes in zip(*(part.shape[:-1] for part in parts), strict=True)]
    return torch.cat([part.expand(*shape, -1) for part in parts], -1)


def _sqrt(a: Value) -> Value:
    """Many positions hold exactly 0, where the infinite slope would turn every gradient into NaN."""
    return a.where(a != 0, 1).sqrt() * (a != 0)


def _table(key: Value, *rows: Value) -> Value:
    return key @ torch.cat(torch.broadcast_tensors(*rows), -2)


def _band(vector: Value, weights: Value) -> Value:
    reach = weights.shape[-1] // 2
    neighbours = F.pad(vector, (reach, reach)).unfold(-1, weights.shape[-1], 1)
    return (neighbours * weights.flip(-1)[..., None, :]).sum(-1)


def fading_band(width: int, reach: Float[Tensor, "*batch"]) -> Float[Tensor, "*batch width width"]:
    """The table whose row i has exp(-(j - i - 1) / reach) in each column j past i."""
    gaps = torch.arange(width) - torch.arange(width)[:, None] - 1
    return (-gaps.clamp_min(0) / reach[..., None, None]).exp() * (gaps >= 0)


def _above(vector: Value, reach: Value) -> Value:
    return vector @ fading_band(vector.shape[-1], reach[:, 0, 0])


def _below(vector: Value, reach: Value) -> Value:
    return vector @ fading_band(vector.shape[-1], reach[:, 0, 0]).mT


ELEMENTWISE: Mapping[str, Callable[[Value], Value]] = {
    "abs": torch.abs,
    "exp": torch.exp,
    "log": torch.log,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "sqrt": _sqrt,
    "square": torch.square,
    "step": lambda a: a.sign().relu().where(~a.isnan(), a),
    "tanh": torch.tanh,
}

#: Those that are called by name.
NAMED: Mapping[str, Function] = {
    **{name: Function(f"{name}(a)", _same_width, compute) for name, compute in ELEMENTWISE.items()},
    "max": Function("max(a, b)", _like_a_sum, torch.maximum, 2),
    "min": Function("min(a, b)", _like_a_sum, torch.minimum, 2),
    "sum": Function("sum(v)", _a_number, lambda v: v.sum(-1, keepdim=True)),
    "dot": Function("dot(u, v)", _of_dot, lambda u, v: (u * v).sum(-1, keepdim=True), 2),
    "norm": Function("norm(u, v, ...)", _a_number, lambda *parts: join(*parts).norm(dim=-1, keepdim=True), None),
    "softmax": Function("softmax(v)", _same_width, lambda v: v.softmax(-1)),
    "outer": Function("outer(u, v)", _of_outer, lambda u, v: (u[..., None] * v[..., None, :]).flatten(-2), 2),
    "table": Function("table(v, [[1, 2], [3, 4]])", _of_table, _table, None),
    "band": Function("band(v, [1, 2, 1])", _of_band, _band, 2),
    "above": Function("above(v, 2.5)", _of_fading_band, _above, 2),
    "below": Function("below(v, 2.5)", _of_fading_band, _below, 2),
    "shift": Function("shift(v, 1)", _same_width, lambda v, steps: v.roll(steps, -1), n_indices=1),
    "at": Function("at(0)", _a_number, None, n_arguments=0, n_indices=1),
    "back": Function("back(1)", _a_number, None, n_arguments=0, n_indices=1),
    "mirror": Function("mirror(8)", _a_number, None, n_arguments=0, n_indices=1),
    "source": Function("source(a)", _same_width, lambda a: a),
}

#: With those that are written as operators and brackets.
FUNCTIONS: Mapping[str, Function] = {
    **NAMED,
    "+": Function("a + b", _like_a_sum, torch.add, 2),
    "-": Function("a - b", _like_a_sum, torch.sub, 2),
    "*": Function("a * b", _like_a_product, torch.mul, 2),
    "/": Function("a / b", _like_a_product, torch.div, 2),
    "negative": Function("-a", _same_width, torch.neg),
    "join": Function("[a, b, ...]", _of_join, join, None),
    "part": Function("v[0:2]", _of_part, lambda v, start, stop: v[..., start:stop], n_indices=2),
}


def call(name: str, *arguments: Node, indices: Sequence[int] = ()) -> Call:
    """A node whose types have been checked."""
    function = FUNCTIONS[name]
    has_enough = len(arguments) > 0 if function.n_arguments is None else len(arguments) == function.n_arguments
    require(has_enough and len(indices) == function.n_indices, f"This is written as in {function.usage}.")
    width = function.width(arguments, indices)
    require(width <= MAX_WIDTH, f"This would be {described(width)}, and the limit is {MAX_WIDTH:,}.")
    node = Call(name, arguments, tuple(indices), width, _varies(name, arguments, indices))
    if node.varies.is_mixed and arguments:
        _check_is_a_score(node)
    return node


def _varies(name: str, arguments: Sequence[Node], indices: Sequence[int]) -> Varies:
    varies = reduce(or_, (node.varies for node in arguments), Varies.NEVER)
    match name:
        case "at":
            require(indices[0] >= 0, "Positions count from 0.")
            return Varies.HERE
        case "back":
            return Varies.OFFSET
        case "mirror":
            require(0 <= indices[0] < MAX_SQUARE, f"Two positions add up to between 0 and {MAX_SQUARE - 1:,} here.")
            return Varies.HERE | Varies.SOURCE
        case "source":
            require(varies in Varies.HERE, "source(...) takes what one position holds, with no relation inside.")
            return Varies.SOURCE if varies else Varies.NEVER
    return varies


def _check_is_a_score(node: Call) -> None:
    """Where destination and source meet, the result must stay a sum of products, since a head computes no other."""
    require(
        node.function in ("+", "-", "*", "/", "negative", "dot"),
        "A score is a sum of products, so a function can be of the destination, of the source or of their distance, "
        "but not of two of them.",
    )
    if node.function == "/":
        require(not node.arguments[1].varies.is_mixed, "A score can be divided by only one position's value.")
    if any(argument.width > 1 for argument in node.arguments):
        sides = {argument.varies for argument in node.arguments}
        require(
            node.function == "dot" and sides == {Varies.HERE, Varies.SOURCE},
            "Vectors of two positions meet only in a dot product, as in dot(a * u, source(b * v)).",
        )
