"""From text to a listing. Every mistake is found before anything runs, and all are reported at once."""

import ast
import re
from collections.abc import Sequence
from itertools import count
from typing import Any

from mechstat.core.errors import MechstatError, require, unknown, whole_number
from mechstat.core.heads import heads_named
from mechstat.programs.expressions import ExpressionReader, quoted
from mechstat.programs.functions import described
from mechstat.programs.layers import binding_mistakes
from mechstat.programs.listing import OUTPUT, Gather, Line, Listing, Map, Margin, Mistake, refuse
from mechstat.programs.nodes import RELATIONS, Name, Node, Varies
from mechstat.programs.signature import Signature
from mechstat.programs.statements import Statement, statements_of
from mechstat.programs.terms import terms_of

#: A sum or a product nests one deeper with each of its terms.
MAX_NESTING = 100

_GATHER_KEYWORDS = ("score", "heads", "linear", "window")
_SIGNATURE_FIRST = "A program first states what it takes, as in `inputs = Tokens(vocab=3)`."
#: Without a signature these may or may not be inputs, so no line is blamed for reading them.
_ANY_INPUT = ("position", "token", "x", "y", "label", "is_query", "is_y")


def parse(text: str) -> Listing:
    statements, closing = statements_of(text)
    parser = _Parser(statements)
    opening = statements[0] if statements and _targets(statements[0]) == ["inputs"] else None
    signature = parser.signature(opening, statements[0].number if statements else 1)
    for statement in statements[1:] if opening else statements:
        parser.line(statement)
    if OUTPUT not in parser.names:
        parser.mistakes.append((statements[-1].number if statements else 1, f"No line defines `{OUTPUT}`."))
    refuse([*parser.mistakes, *binding_mistakes(parser.lines)], "This program can't run")
    assert opening is not None and signature is not None
    return Listing(signature, tuple(parser.lines), opening.margin, closing)


class _Parser:
    def __init__(self, statements: Sequence[Statement]) -> None:
        #: None for a variable whose own line has a mistake.
        self.names: dict[str, Name | None] = {}
        self.lines: list[Line] = []
        self.mistakes: list[Mistake] = []
        self._defined_on = {name: each.number for each in reversed(statements) for name in _targets(each)}
        self._reserved = {"inputs", *RELATIONS}
        self._slots = count()

    def signature(self, statement: Statement | None, number: int) -> Signature | None:
        try:
            signature = _signature(statement)
        except MechstatError as mistake:
            self.mistakes.append((number, str(mistake)))
            self.names = dict.fromkeys(name for name in _ANY_INPUT if name not in self._defined_on)
            return None
        self.names = {name: Name(name, width) for name, width in signature.widths().items()}
        self._reserved.update(self.names)
        return signature

    def line(self, statement: Statement) -> None:
        try:
            names, tree = _assignment(statement)
            self._check_new(names, statement.number)
            self._define(names, tree, statement.margin)
        except MechstatError as mistake:
            self.mistakes.append((statement.number, str(mistake)))
        for name in _targets(statement):
            self.names.setdefault(name, None)

    def _check_new(self, names: Sequence[str], number: int) -> None:
        for name in names:
            if name in self._reserved:
                self.mistakes.append((number, f"`{name}` is one of the language's own names. Choose another."))
            elif name in self.names or names.count(name) > 1:
                earlier = self._defined_on.get(name, number)
                self.mistakes.append((number, f"`{name}` is defined on line {earlier} already. Choose a new name."))
            elif name.startswith("_"):
                self.mistakes.append((number, f"`{name}` can't begin with an underscore."))

    def _define(self, names: tuple[str, ...], tree: ast.expr, margin: Margin) -> None:
        match tree:
            case ast.Call(func=ast.Name(id="gather")):
                self._gather(names, tree, margin)
            case _:
                require(len(names) == 1, "Only a gather defines several variables on one line.")
                if (value := self._read(tree, margin)) is not None:
                    self.lines.append(Map(names[0], value, margin))
                    self.names.setdefault(names[0], Name(names[0], value.width, value.varies))

    def _gather(self, names: tuple[str, ...], tree: ast.Call, margin: Margin) -> None:
        values = [self._read(each, margin) for each in tree.args]
        keywords = _keywords(tree)
        score = self._score(keywords["score"], margin) if "score" in keywords else None
        for keyword in keywords:
            if keyword not in _GATHER_KEYWORDS:
                raise unknown("argument of gather", keyword, _GATHER_KEYWORDS)
        heads = tuple(heads_named(_literal(keywords["heads"]))) if "heads" in keywords else ()
        linear = _literal(keywords["linear"]) if "linear" in keywords else False
        window = whole_number("window", _literal(keywords["window"]), 1) if "window" in keywords else None
        # It is kept whatever is wrong with its values, so that its heads are checked too.
        sound = tuple(value for value in values if value is not None)
        self.lines.append(Gather(names, sound, score, heads, bool(linear), margin, window))
        require(isinstance(linear, bool), "linear is True or False.")
        require("score" in keywords or not linear, "A linear gather's weights are its score, so it needs one.")
        require(len(values) == len(names), f"This gathers {len(values)} values into {len(names)} variables.")
        for name, value in zip(names, values, strict=True):
            self.names.setdefault(name, None if value is None else Name(name, value.width, Varies.HERE))

    def _score(self, tree: ast.expr, margin: Margin) -> Node | None:
        score = self._read(tree, margin, in_score=True)
        if score is not None:
            require(score.width == 1, f"A score is a number, and this one is {described(score.width)}.")
            terms_of(score)
        return score

    def _read(self, tree: ast.expr, margin: Margin, in_score: bool = False) -> Node | None:
        def report(text: str) -> None:
            self.mistakes.append((margin.number, text))

        return ExpressionReader(self.names, self._defined_on, self._slots, report, in_score).read(tree)


def _targets(statement: Statement) -> list[str]:
    """The names that a statement seems to define, even if it doesn't parse."""
    return re.findall(r"\w+", statement.code.partition("=")[0]) if "=" in statement.code else []


def _assignment(statement: Statement) -> tuple[tuple[str, ...], ast.expr]:
    match _syntax_tree(statement.code).body:
        case [ast.Assign(targets=[target], value=value)]:
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            names = tuple(part.id for part in parts if isinstance(part, ast.Name))
            if names and len(names) == len(parts):
                return names, value
    raise MechstatError("Each line is one definition, of the form `name = ...`.")


def _syntax_tree(code: str) -> ast.Module:
    too_deep = f"This line nests more than {MAX_NESTING} deep, counting each term of a sum. Split it."
    try:
        tree = ast.parse(code)
    except SyntaxError as error:
        raise MechstatError(too_deep if "too many nested" in error.msg else f"Syntax error: {error.msg}.") from None
    except (RecursionError, MemoryError):
        raise MechstatError(too_deep) from None
    level: list[ast.AST] = list(tree.body)
    # The statement itself is one level, and the context of the deepest name another.
    for _ in range(MAX_NESTING + 2):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    require(not level, too_deep)
    return tree


def _signature(statement: Statement | None) -> Signature:
    match statement and _assignment(statement)[1]:
        case ast.Call(func=ast.Name(id=form), args=[]) as tree:
            return Signature.parse(form, {name: _literal(value) for name, value in _keywords(tree).items()})
    raise MechstatError(_SIGNATURE_FIRST)


def _keywords(tree: ast.Call) -> dict[str, ast.expr]:
    keywords = {keyword.arg or "**": keyword.value for keyword in tree.keywords}
    require(len(keywords) == len(tree.keywords), "An argument is given twice.")
    return keywords


def _literal(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(value=str() | bool() as value):
            return value
        case ast.Constant(value=int() as value) if value < 2**63:
            return value
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return [_literal(part) for part in parts]
    raise MechstatError(f'`{quoted(tree)}` must be plain, as are 3, True and "L0H1" with its quotes.')
