"""A program as the source of a Python module that needs only NumPy."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from functools import cache

from mechstat.core.forms import Labelled, Pairs, Tokens, Vectors
from mechstat.programs import numpy_parts
from mechstat.programs.listing import OUTPUT, Gather, Line, Listing
from mechstat.programs.nodes import DISTANCE, FIRST, Name, Node, Number
from mechstat.programs.printing import is_operation, operation
from mechstat.programs.signature import Signature
from mechstat.programs.terms import ONE, Term

#: Where NumPy has the function, or where its name is Python's own. The others keep theirs, in `numpy_parts`.
_SPELLINGS = {
    **{name: f"np.{name}" for name in ("abs", "exp", "log", "sqrt", "square", "tanh")},
    "max": "np.maximum",
    "min": "np.minimum",
    "sum": "total",
}
#: The module's own local names. No variable of a program begins with an underscore.
_OFFSET, _VISIBLE, _SCORE, _N = "_offset", "_visible", "_score", "_n_positions"


def numpy_source(listing: Listing) -> str:
    signature, writer = listing.signature, _Writer(_python_names(listing))
    body = [
        '"""The output at each query, as [episode, query, out]."""',
        *_inputs(signature),
        *_positions(signature),
        *(text for line in listing.lines for text in ["", *writer.line(line)]),
        "",
        f"_shape = (len({next(iter(signature.form.shapes()))}), {_N}, {listing.widths[OUTPUT]})",
        f"return np.broadcast_to({OUTPUT}, _shape)[:, {_slice(signature.queries)}].copy()",
    ]
    indented = "\n".join(f"    {text}".rstrip() for text in body)
    predict = f"def predict({', '.join(signature.form.shapes())}):\n{indented}\n"
    opening = f'"""A mechstat program for {signature}, in NumPy."""\n\nimport numpy as np\n'
    return "\n\n".join([opening, predict, *_parts_called_by(predict)])


def _inputs(signature: Signature) -> Iterator[str]:
    match signature.form:
        case Tokens(vocab=vocab):
            token = f"one_hot(tokens, {vocab})"
            yield f"token = padded({token}, {signature.prefix}, 0)" if signature.prefix else f"token = {token}"
        case Vectors(dim=dim):
            yield f"x = points(x, {dim})"
        case Pairs(dim=dim) if signature.is_joined:
            yield f"x = points(x, {dim})"
            yield "y = padded(np.asarray(y, dtype=float)[:, :-1, None], 0, 1)"
        case Pairs(dim=dim):
            yield f"x = at_every_second(points(x, {dim}), 0)"
            yield "y = at_every_second(np.asarray(y)[..., None], 1)"
        case Labelled(dim=dim, n_classes=n_classes):
            yield f"x = points(np.concatenate([context_x, np.asarray(query_x)[:, None]], 1), {dim})"
            yield f"label = padded(one_hot(context_y, {n_classes}), 0, 1)"
            if signature.interleaved:
                yield "x, label = at_every_second(x, 0)[:, :-1], at_every_second(label, 1)[:, :-1]"
            if n_classes == 2:
                yield "y = label[..., 1:] - label[..., :1]"


def _positions(signature: Signature) -> Iterator[str]:
    yield f"{_N} = {'token' if isinstance(signature.form, Tokens) else 'x'}.shape[1]"
    yield f"position = np.arange({_N}, dtype=float)[None, :, None]"
    if isinstance(signature.form, Labelled) or signature.is_joined:
        yield f"is_query = 1.0 * (position == {_N} - 1)"
    if signature.interleaved:
        yield "is_y = position % 2"
    yield f"{_OFFSET} = np.arange(1 - {_N}, {_N}, dtype=float)[None, :, None]"
    yield f"{_VISIBLE} = " + (f"np.tri({_N}, dtype=bool)" if signature.causal else f"np.ones(({_N}, {_N}), bool)")


class _Writer:
    def __init__(self, renamed: Mapping[str, str]) -> None:
        self._renamed = renamed

    def line(self, line: Line) -> Iterator[str]:
        yield from (comment for comment in line.margin.above if comment)
        if line.margin.comment:
            yield f"# {line.margin.comment}"
        if not isinstance(line, Gather):
            yield f"{self._renamed[line.name]} = {self._expression(line.value)}"
            return
        # A line for each term, since Python limits how long a sum may be.
        terms = [self._term(term) for term in line.terms] or ["0.0"]
        yield f"{_SCORE} = {terms[0]}"
        yield from (f"{_SCORE} = {_SCORE} + {term}" for term in terms[1:])
        rule = ", linear=True" if line.linear else ""
        visible = _VISIBLE if line.window is None else f"within({_VISIBLE}, {line.window})"
        for name, value in zip(line.names, line.values, strict=True):
            yield f"{self._renamed[name]} = gather({self._expression(value)}, {_SCORE}, {visible}{rule})"

    def _term(self, term: Term) -> str:
        product = f"pairwise({self._expression(term.dest)}, {self._expression(term.source)})"
        relation = f"by_offset({self._expression(term.offset)}, {_N})"
        if term.is_bias:
            return relation
        return product if term.offset == ONE else f"{product} * {relation}"

    def _expression(self, node: Node) -> str:
        if isinstance(node, Number):
            return repr(node.value)
        if isinstance(node, Name):
            relations = {FIRST: "(1.0 * (position == 0))", DISTANCE: f"np.abs({_OFFSET})"}
            return relations.get(node) or self._renamed.get(node.name, node.name)
        if is_operation(node):
            return operation(node, self._expression)
        if node.function in ("at", "back"):
            return f"(1.0 * ({'position' if node.function == 'at' else _OFFSET} == {node.indices[0]}))"
        parts = ", ".join([*map(self._expression, node.arguments), *map(str, node.indices)])
        if node.function == "source":
            return f"({parts})" if is_operation(node.arguments[0]) else parts
        return f"{_SPELLINGS.get(node.function, node.function)}({parts})"


def _python_names(listing: Listing) -> dict[str, str]:
    """A variable named like something that `predict` needs gets an underscore before it."""
    taken = {"np", "len", "float", "bool", *_parts(), *listing.signature.form.shapes()}
    return {name: f"_{name}" if name in taken else name for name in listing.widths}


def _slice(rows: slice) -> str:
    return f"{rows.start}:" + (f":{rows.step}" if rows.step else "")


@cache
def _parts() -> dict[str, str]:
    return {name: inspect.getsource(part) for name, part in vars(numpy_parts).items() if inspect.isfunction(part)}


def _parts_called_by(source: str) -> list[str]:
    """With those that they call in turn."""
    needed: set[str] = set()
    waiting = [source]
    while waiting:
        calls = (node.func for node in ast.walk(ast.parse(waiting.pop())) if isinstance(node, ast.Call))
        named = {function.id for function in calls if isinstance(function, ast.Name)}
        new = named.intersection(_parts()) - needed
        needed |= new
        waiting += [_parts()[name] for name in new]
    return [text for name, text in _parts().items() if name in needed]
