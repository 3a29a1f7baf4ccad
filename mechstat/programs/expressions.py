"""From Python's syntax tree of an expression to our typed nodes. Nothing is ever executed."""

import ast
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mechstat.core.errors import MechstatError, require, unknown
from mechstat.programs.functions import NAMED, call
from mechstat.programs.nodes import RELATIONS, Name, Node, Number

_OPERATORS: Mapping[type[ast.operator], str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}
_LARGEST_INDEX = 2**31
_ONLY_IN_A_SCORE = "It relates two positions, so it belongs in a gather's score."


@dataclass(frozen=True)
class ExpressionReader:
    """None stands for an expression with a mistake in it. What is built on it is None too, with no second report."""

    names: Mapping[str, Name | None]
    #: The line on which each variable is defined, later ones included.
    defined_on: Mapping[str, int]
    #: Gives each constant its slot.
    slots: Iterator[int]
    report: Callable[[str], None]
    in_score: bool = False

    def read(self, tree: ast.expr) -> Node | None:
        try:
            return self._node(tree)
        except MechstatError as mistake:
            self.report(f"`{quoted(tree)}`: {mistake}")
            return None

    def _node(self, tree: ast.expr) -> Node | None:
        if (value := literal_number(tree)) is not None:
            require(abs(value) <= sys.float_info.max, "This number is too large.")
            # Adding 0.0 turns -0.0 into it.
            return Number(value + 0.0, None if value in (0, 1, -1) else next(self.slots))
        match tree:
            case ast.Name(id=name):
                return self._name(name)
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
                return self._call(_OPERATORS[type(operator)], [left, right])
            case ast.BinOp(op=ast.Pow() | ast.BitXor()):
                raise MechstatError("There are no powers. Use square(a), sqrt(a) or exp(b * log(a)).")
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return self._call("negative", [operand])
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return self.read(operand)
            case ast.List(elts=parts):
                return self._call("join", parts)
            case ast.Subscript(value=vector, slice=index):
                return self._part(self.read(vector), index)
            case ast.Call(func=ast.Name(id=name)):
                return self._named_call(name, tree)
        raise MechstatError("A program has only numbers, names, + - * /, lists, coordinates and its own functions.")

    def _name(self, name: str) -> Node | None:
        if name in RELATIONS:
            require(self.in_score, _ONLY_IN_A_SCORE + (" The first position is at(0)." if name == "first" else ""))
            return RELATIONS[name]
        if name in self.names:
            return self.names[name]
        require(name not in self.defined_on, f"It is not defined until line {self.defined_on.get(name)}.")
        raise unknown("name", name, [*self.names, *(RELATIONS if self.in_score else ())])

    def _named_call(self, name: str, tree: ast.Call) -> Node | None:
        require(name != "gather", "A gather takes a line of its own, as in `mean = gather(x)`.")
        if name not in NAMED:
            raise unknown("function", name, NAMED)
        require(self.in_score or name not in ("source", "back", "mirror"), _ONLY_IN_A_SCORE)
        function, arguments = NAMED[name], tree.args
        misuse = f"This is written as in {function.usage}."
        require(not tree.keywords and len(arguments) >= function.n_indices, misuse)
        if name == "table":
            match arguments:
                case [key, ast.List(elts=rows)]:
                    return self._call(name, [key, *rows])
            raise MechstatError(misuse)
        n_values = len(arguments) - function.n_indices
        return self._call(name, arguments[:n_values], [_index(each) for each in arguments[n_values:]])

    def _call(self, name: str, trees: Sequence[ast.expr], indices: Sequence[int] = ()) -> Node | None:
        arguments = [node for tree in trees if (node := self.read(tree)) is not None]
        return call(name, *arguments, indices=indices) if len(arguments) == len(trees) else None

    def _part(self, vector: Node | None, index: ast.expr) -> Node | None:
        if vector is None:
            return None

        def coordinate(tree: ast.expr | None, default: int = 0) -> int:
            given = default if tree is None else _index(tree)
            return given + vector.width if given < 0 else given

        if isinstance(index, ast.Slice):
            require(index.step is None, "A range of coordinates has no step.")
            return call("part", vector, indices=(coordinate(index.lower), coordinate(index.upper, vector.width)))
        return call("part", vector, indices=(coordinate(index), coordinate(index) + 1))


def literal_number(tree: ast.expr) -> float | None:
    """The value of a number with any signs before it, and None for all else."""
    match tree:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if (number := literal_number(operand)) is not None:
                return -number if isinstance(sign, ast.USub) else number
    return None


def _index(tree: ast.expr) -> int:
    value = literal_number(tree)
    if not isinstance(value, int) or abs(value) > _LARGEST_INDEX:
        raise MechstatError(f"An index or an offset is a plain whole number, not {quoted(tree)}.")
    return value


def quoted(tree: ast.AST) -> str:
    try:
        text = ast.unparse(tree)
    except ValueError:  # Python refuses to write out an integer of thousands of digits
        return "…"
    return text if len(text) <= 60 else f"{text[:59]}…"
