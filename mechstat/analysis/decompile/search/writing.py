"""From a draft to the text of a program."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mechstat.analysis.decompile.search.draft import Draft, Terms
from mechstat.analysis.decompile.search.expressions import FIRST, ONE, Expr, depth_of, ones
from mechstat.core.heads import Head
from mechstat.programs.signature import Signature
from mechstat.programs.statements import HEADER

# A sum with more terms than this gets a line of its own, even if it is read only once.
_MOST_TERMS_INLINE = 2
# With at least this many entries from one vector, a table is easier to read than the entries are.
_FEWEST_IN_A_TABLE = 3
# A longer comment goes above its line.
_LONGEST_BESIDE, _COMMENT_WIDTH = 32, 100


class Label(NamedTuple):
    name: str
    #: What its line does, and what was seen of its values.
    comment: str = ""
    seen: str = ""


def named_in(draft: Draft) -> list[Expr]:
    """The variables that get a name, in the order of their lines: by level, and those of one gather together."""
    maps = [expr for expr in draft.live if expr.operation != "gathered" and _needs_a_name(expr, draft)]
    ordered = []
    for level in range(draft.last_stage + 1):
        for score in sorted(
            (score for score in draft.live_scores if depth_of(score) == level - 1), key=lambda s: s.details
        ):
            ordered += [expr for expr in draft.live if expr.operation == "gathered" and expr.arguments[0] == score]
        ordered += [expr for expr in maps if draft.level(expr) == level]
    return ordered


def _needs_a_name(expr: Expr, draft: Draft) -> bool:
    if expr == draft.output:
        return True
    if not expr.is_variable or expr.operation in ("given", "at", "coordinate") or expr == ones(expr.width):
        return False
    if expr.operation == "fixed":
        return sum(expr.details) > 1
    if expr.operation == "shift":
        return False
    n_readers = sum(_times_written(expr, reader, draft) for reader in draft.live if reader.operation != "pair")
    n_readers += sum(term.arguments.count(expr) for score in draft.live_scores for term in draft.sums[score])
    return n_readers > 1 or len(draft.sums.get(expr, ())) > _MOST_TERMS_INLINE or _nesting(expr, draft) > 3


def _times_written(expr: Expr, reader: Expr, draft: Draft) -> int:
    """At most. A shift or a coordinate has no name, and so is written out for each of its own readers."""
    count = draft.parts_of(reader).count(expr)
    if reader.operation == "product":
        return min(count, 1)
    return 2 * count if reader.operation in ("shift", "coordinate") else count


def _nesting(expr: Expr, draft: Draft) -> int:
    inline = [part for part in draft.parts_of(expr) if part.operation != "gathered" and not _needs_a_name(part, draft)]
    return max((1 + _nesting(part, draft) for part in inline if draft.parts_of(part)), default=0)


def text_of_draft(
    draft: Draft, signature: Signature, heads: Mapping[Expr, Sequence[Head]], labels: Mapping[Expr, Label]
) -> str:
    """`labels` has each of `named_in(draft)`, in that order."""
    writer = _Writer(draft, {expr: label.name for expr, label in labels.items()})
    lines: dict[Expr, list[Expr]] = {}
    for expr in labels:
        lines.setdefault(expr.arguments[0] if expr.operation == "gathered" else expr, []).append(expr)
    texts = [HEADER, f"inputs = {signature}"]
    for subject, variables in lines.items():
        code = writer.gather(subject, variables, heads[subject]) if subject in heads else writer.definition(subject)
        remarks = [labels[variables[0]].comment, *(labels[expr].seen for expr in variables)]
        texts += _commented(
            f"{', '.join(labels[expr].name for expr in variables)} = {code}", list(filter(None, remarks))
        )
    return "\n".join(texts)


def _commented(code: str, remarks: Sequence[str]) -> list[str]:
    if len(remarks) == 1 and len(remarks[0]) <= _LONGEST_BESIDE and len(code) <= _COMMENT_WIDTH:
        return [f"{code}  # {remarks[0]}"]
    above = [line for remark in remarks for line in textwrap.wrap(remark, _COMMENT_WIDTH, subsequent_indent="  ")]
    return [*(f"# {line}" for line in above), code]


class _Writer:
    """It sets brackets around all that might need them. Printing the parsed program takes out those that don't."""

    def __init__(self, draft: Draft, names: Mapping[Expr, str]) -> None:
        self._draft, self._names = draft, names

    def gather(self, score: Expr, variables: Sequence[Expr], heads: Sequence[Head]) -> str:
        parts = [self._spread(variable.arguments[1]) for variable in variables]
        if terms := self._draft.sums[score]:
            parts.append(f"score={_weighted([(constant, self._pair(term)) for term, constant in terms.items()])}")
        if self._draft.linear:
            parts += ["linear=True"] if terms else ["score=0", "linear=True"]
        if window := self._draft.window_of(score):
            parts.append(f"window={window}")
        return f"gather({', '.join(parts)}, heads={[str(head) for head in heads]})"

    def definition(self, expr: Expr) -> str:
        if expr.operation == "sum":
            return self._sum(self._draft.sums[expr], expr.width)
        if expr.operation == "product":
            return " * ".join(self._factors(expr)).replace(" * 1 / ", " / ")
        parts = [self._spread(argument) for argument in expr.arguments]
        match expr.operation:
            case "given":
                return str(expr.details[0])
            case "fixed":
                return "1" if expr == ONE else str(list(expr.details))
            case "dot" if ones(expr.arguments[0].width) in expr.arguments:
                return f"sum({parts[expr.arguments[0] == ones(expr.arguments[0].width)]})"
            case "coordinate":
                return f"{parts[0]}[{expr.details[0]}]"
            case "rsqrt":
                return f"1 / sqrt({parts[0]})"
        return f"{expr.operation}({', '.join([*parts, *map(str, expr.details)])})"

    def _spread(self, expr: Expr) -> str:
        return self._names.get(expr) or f"({self.definition(expr)})"

    def _factors(self, expr: Expr) -> list[str]:
        """Divisors come last."""
        if expr.operation == "rsqrt" and expr not in self._names:
            return [self.definition(expr)]
        if expr.operation != "product":
            return [self._spread(expr)]
        a, b = expr.arguments
        if a == b:
            return [f"square({self._spread(a)})"]
        factors = [
            text for part in (a, b) for text in ([self._names[part]] if part in self._names else self._factors(part))
        ]
        return sorted(factors, key=lambda text: text.startswith("1 / "))

    def _term(self, expr: Expr) -> list[str]:
        if expr == ones(expr.width):
            return []
        return [self._names[expr]] if expr in self._names else self._factors(expr)

    def _pair(self, term: Expr) -> list[str]:
        dest, source, related = term.arguments
        if dest.width > 1:
            return [f"dot({self._spread(dest)}, source({self._spread(source)}))"]
        factors = self._term(dest)
        if source != ONE:
            factors.append("first" if source in FIRST else f"source({self._spread(source)})")
        match related.details:
            case ("log distance",):
                factors.append("log(1 + distance)")
            case ("distance",):
                factors.append("distance")
            case (name, index):
                factors.append(f"{name}({index})")
        return factors

    def _sum(self, terms: Terms, width: int) -> str:
        tables = list(self._tables(terms, width))
        in_tables = {term for _, entries in tables for term in entries}
        rest = [(constant, self._term(term)) for term, constant in terms.items() if term not in in_tables]
        parts = [*((1.0, [text]) for text, _ in tables), *rest]
        if width > 1 and not any(factors for _, factors in parts):
            # A constant alone would not be as wide as it must.
            return f"{_weighted(parts)} * {[1] * width}"
        return _weighted(parts)

    def _tables(self, terms: Terms, width: int) -> Iterator[tuple[str, list[Expr]]]:
        """Terms that each add one number to one coordinate, gathered into rows."""
        entries: dict[Expr, dict[Expr, tuple[int, int]]] = {}
        for term in terms:
            key, axis = term.arguments if term.operation == "product" else (ONE, term)
            is_entry = width > 1 and key.width == 1 and axis.operation == "fixed" and sum(axis.details) == 1
            if is_entry and term not in self._names:
                is_part = key.operation == "coordinate"
                vector, row = (key.arguments[0], key.details[0]) if is_part else (key, 0)
                entries.setdefault(vector, {})[term] = row, axis.details.index(1)
        for vector, places in entries.items():
            rows = [[0.0] * width for _ in range(vector.width)]
            for term, (row, column) in places.items():
                rows[row][column] = terms[term]
            if vector.width == 1:
                yield " * ".join([*self._term(vector), str(rows[0])]).replace(" * 1 / ", " / "), list(places)
            elif len(places) >= _FEWEST_IN_A_TABLE:
                yield f"table({self._spread(vector)}, {rows})", list(places)


def _weighted(terms: Sequence[tuple[float, Sequence[str]]]) -> str:
    """Positive terms come first, so that a sum opens with no sign if it can."""
    text = ""
    for constant, factors in sorted(terms, key=lambda term: (term[0] < 0, term[0] != 1)):
        shown = factors if abs(constant) == 1 and factors else [repr(abs(constant)), *factors]
        text += (" - " if constant < 0 else " + ") + " * ".join(shown).replace(" * 1 / ", " / ")
    return text.removeprefix(" + ").strip() or "0"
