"""A program as a listing for a paper."""

from mechstat.programs.listing import Listing
from mechstat.programs.printing import text_of

# A verbatim environment would end wherever a comment said so. By its code, a character is safe in any typewriter font.
_SPECIAL = "\\{}$&#^_%~<>|\"`'!?:;[]*"
_ESCAPES = str.maketrans({character: rf"\symbol{{{ord(character)}}}" for character in _SPECIAL} | {"-": "-{}"})


def latex_source(listing: Listing) -> str:
    """It needs no package. Comments are slanted, and a line that is too long for the column wraps."""
    lines = [_line(text) for text in text_of(listing).splitlines()]
    return "\n".join([r"\begin{flushleft}\ttfamily\footnotesize", *lines, r"\end{flushleft}", ""])


def _line(text: str) -> str:
    code, sign, comment = text.partition("#")
    indent = len(code) - len(code.lstrip())
    remark = rf"{' ' * bool(code.strip())}\textsl{{{_escaped(sign + comment)}}}" if sign else ""
    return rf"\hangindent=3em\noindent\mbox{{{'~' * indent}}}{_escaped(code)}{remark}\par"


def _escaped(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split()).translate(_ESCAPES)
