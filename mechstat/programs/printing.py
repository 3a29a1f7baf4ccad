"""From a listing to its text. Parsing that text gives the same listing."""

from collections.abc import Callable, Sequence

from mechstat.programs.listing import Gather, Line, Listing, Margin
from mechstat.programs.nodes import Call, Name, Node, Number
from mechstat.programs.statements import HEADER

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, "negative": 3}
_TIGHTEST = 4
# Longer names and lines stand out of line, so that they don't push all the others to the right.
_ALIGNED_NAMES, _ALIGNED_CODE = 12, 84
_LONGEST, _INDENT = 117, "    "


def text_of(listing: Listing) -> str:
    rows = [("inputs", str(listing.signature), listing.signature_margin)]
    rows += [(", ".join(line.names), _folded(line), line.margin) for line in listing.lines]
    name_width = _widest([names for names, _, _ in rows], _ALIGNED_NAMES)
    coded = [(f"{names:<{name_width}} = {value}", margin) for names, value, margin in rows]
    code_width = _widest([code for code, margin in coded if margin.comment], _ALIGNED_CODE)
    body = [text for code, margin in coded for text in _with_margin(code, margin, code_width)]
    return "\n".join([HEADER, *body, *listing.closing]) + "\n"


def definition(line: Line) -> str:
    """What stands after the equals sign."""
    if not isinstance(line, Gather):
        return expression(line.value)
    return f"gather({', '.join(_arguments(line, expression))})"


def _folded(line: Line) -> str:
    """A long gather has a line for each argument, and a long sum a line for each term."""
    if len(", ".join(line.names)) + len(definition(line)) <= _LONGEST:
        return definition(line)
    if not isinstance(line, Gather):
        return _folded_sum(line.value, "")
    arguments = _arguments(line, lambda score: _folded_sum(score, _INDENT))
    return "\n".join(["gather(", *(f"{_INDENT}{argument}," for argument in arguments), ")"])


def _folded_sum(node: Node, indent: str) -> str:
    first, later = node, list[str]()
    while isinstance(first, Call) and first.function in ("+", "-"):
        later.insert(0, f"{first.function} {_operand(first.arguments[1], _PRECEDENCE['*'], expression)}")
        first = first.arguments[0]
    if not later or len(expression(node)) <= _ALIGNED_CODE:
        return expression(node)
    return "\n".join(["(", *(f"{indent}{_INDENT}{term}" for term in (expression(first), *later)), f"{indent})"])


def _arguments(line: Gather, write_score: Callable[[Node], str]) -> list[str]:
    parts = [expression(value) for value in line.values]
    if line.score is not None:
        parts.append(f"score={write_score(line.score)}")
    if line.linear:
        parts.append("linear=True")
    if line.window is not None:
        parts.append(f"window={line.window}")
    if line.heads:
        names = ", ".join(f'"{head}"' for head in line.heads)
        parts.append(f"heads={names}" if len(line.heads) == 1 else f"heads=[{names}]")
    return parts


def expression(node: Node) -> str:
    if isinstance(node, Number):
        return repr(node.value).removesuffix(".0")
    if isinstance(node, Name):
        return node.name
    if node.function in _PRECEDENCE:
        return operation(node, expression)
    if node.function == "part":
        start, stop = node.indices
        coordinates = str(start) if stop == start + 1 else f"{start}:{stop}"
        return f"{_operand(node.arguments[0], _TIGHTEST, expression)}[{coordinates}]"
    parts = [*map(expression, node.arguments), *map(str, node.indices)]
    if node.function == "join":
        return f"[{', '.join(parts)}]"
    if node.function == "table":
        return f"table({parts[0]}, [{', '.join(parts[1:])}])"
    return f"{node.function}({', '.join(parts)})"


def is_operation(node: Node) -> bool:
    return isinstance(node, Call) and node.function in _PRECEDENCE


def operation(node: Call, write: Callable[[Node], str]) -> str:
    """An operator with its operands, and only the brackets that keep the tree as it is."""
    precedence = _PRECEDENCE[node.function]
    right = _operand(node.arguments[-1], precedence + 1, write)
    if node.function == "negative":
        return f"-{right}"
    return f"{_operand(node.arguments[0], precedence, write)} {node.function} {right}"


def _operand(node: Node, precedence: int, write: Callable[[Node], str]) -> str:
    if isinstance(node, Call):
        own = _PRECEDENCE.get(node.function, _TIGHTEST)
    else:
        own = _PRECEDENCE["negative"] if isinstance(node, Number) and node.value < 0 else _TIGHTEST
    return write(node) if own >= precedence else f"({write(node)})"


def _widest(texts: Sequence[str], limit: int) -> int:
    return max((len(text) for text in texts if len(text) <= limit), default=0)


def _with_margin(code: str, margin: Margin, width: int) -> list[str]:
    return [*margin.above, f"{code:<{width}}  # {margin.comment}" if margin.comment else code]
