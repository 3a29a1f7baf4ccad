"""mechstat.Program: an algorithm as text, which runs with no weights."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.core.arguments import as_list
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.files import StrPath, check_writable, read_text, write_atomically
from mechstat.core.heads import Head, heads_named
from mechstat.core.memory import require_memory
from mechstat.core.outputs import Prediction
from mechstat.programs.editing import with_constants
from mechstat.programs.export import numpy_source
from mechstat.programs.latex import latex_source
from mechstat.programs.listing import Gather, Listing
from mechstat.programs.matching import check_episodes_match
from mechstat.programs.parsing import parse
from mechstat.programs.printing import text_of
from mechstat.programs.running import EVERY_EPISODE, Run, Setting, chunk_size
from mechstat.programs.statements import MAX_CHARACTERS

if TYPE_CHECKING:
    import plotly.graph_objects as go

# No encoding that we read takes more bytes for a character.
_MAX_BYTES = 4 * MAX_CHARACTERS


class Program:
    """A list of named variables, each a number or a vector at every position. `str(program)` is its text.

        # mechstat program 1
        inputs   = Tokens(vocab=3)
        before   = gather(token, score=9 * back(1), heads="L0H1")  # the previous token
        followed = gather(token, score=4.3 * dot(token, source(before)), heads="L1H0")
        output   = log(followed + 0.04)

    The text is parsed and never executed. All its mistakes are reported at once, each with its line. A program can
    stand in for a model in `evaluate`, `compare` and `identify`, or be an estimator. It runs in float64 on the CPU.
    """

    def __init__(self, text: str) -> None:
        require(isinstance(text, str), f"A program is made from its text, not from a {type(text).__name__}.")
        self._listing = parse(text)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Open a text file, such as `save` writes."""
        return cls(read_text(Path(path).expanduser(), "The program", _MAX_BYTES))

    def save(self, path: StrPath) -> Path:
        """Write the text, as UTF-8."""
        path = check_writable(path)
        write_atomically(path, str(self).encode())
        return path

    def __repr__(self) -> str:
        return text_of(self._listing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self),)

    @property
    def heads(self) -> list[list[str]]:
        """A list for each bound gather."""
        return [[str(head) for head in gather.heads] for gather in self._listing.bound]

    @property
    def n_constants(self) -> int:
        """The numbers in the text, each time they appear, except sizes, indices, offsets, 0 and ±1."""
        return len(self._listing.constants)

    @torch.no_grad()
    def predict(
        self, episodes: Episodes, donors: Episodes | None = None, heads: str | Iterable[str] | None = None
    ) -> Prediction:
        """`[episode, query, out]`: the logit of class 1, the logits, or the mean.

        Args:
            donors: Other episodes, one for each and as long.
            heads: The gathers that are bound to these take the values that they have on `donors`. A head
                that is in no gather changes nothing.
        """
        listing, named = self._listing, heads_named(as_list(heads))
        swaps = dict.fromkeys(self._gathers_of(named), EVERY_EPISODE)
        check_episodes_match(listing, episodes)
        require(donors is not None or not named, "heads= needs donors=, the episodes to take values from.")
        if donors is not None:
            self._check_donors(episodes, donors)
        parts = []
        for rows in self._chunks(episodes):
            run = Run.of(Setting.of(listing, episodes[rows]))
            if donors is not None and swaps:
                run = run.swapped(Run.of(Setting.of(listing, donors[rows])), swaps)
            # An infinite logit rules an outcome out, as an estimator may.
            parts.append(run.checked_output(allow_infinite=True))
        return torch.cat(parts)

    __call__ = predict

    @torch.no_grad()
    def variables(self, episodes: Episodes) -> dict[str, Float[Tensor, "episode position width"]]:
        """Every variable at every position, by name. A number has width 1."""
        listing = self._listing
        check_episodes_match(listing, episodes)
        n_positions = len(Setting.of(listing, episodes[:1]).positions)
        size = len(episodes) * n_positions * sum(listing.widths.values())
        require_memory(8 * size, f"Every variable of {len(episodes):,} episodes", "Pass fewer episodes.")
        shape = (len(episodes), n_positions)
        variables = {name: torch.empty(*shape, width, dtype=torch.float64) for name, width in listing.widths.items()}
        for rows in self._chunks(episodes):
            run = Run.of(Setting.of(listing, episodes[rows], queries=None))
            for name, values in variables.items():
                values[rows] = run.values[name]
        return variables

    def to_python(self) -> str:
        """The source of a module that needs only NumPy. Its `predict(**inputs)` takes `episodes.inputs` as arrays."""
        return numpy_source(self._listing)

    def to_latex(self) -> str:
        """A listing for a paper, which needs no package. Names and comments stay text."""
        return latex_source(self._listing)

    def plot(self, variable: str | None = None, episodes: Episodes | None = None) -> "go.Figure":
        """The flow from the inputs to the output or, given a variable, its values along the first of `episodes`."""
        # Plotly and pandas take a second to import, which a program that only predicts need not wait for.
        from mechstat.programs import figures

        if variable is None and episodes is None:
            return figures.flow_figure(self._listing)
        require(variable is not None and episodes is not None, 'Give both, as in plot("output", task.sample(1)).')
        assert variable is not None and episodes is not None
        check_episodes_match(self._listing, episodes)
        return figures.variable_figure(self._listing, variable, episodes[:1])

    def _gathers_of(self, named: Sequence[Head]) -> Iterator[Gather]:
        for gather in self._listing.bound:
            if any(head in named for head in gather.heads):
                missing = ", ".join(str(head) for head in gather.heads if head not in named)
                require(
                    not missing, f"line {gather.margin.number}: This gather's heads act as one. Also name {missing}."
                )
                yield gather

    def _check_donors(self, episodes: Episodes, donors: Episodes) -> None:
        check_episodes_match(self._listing, donors)
        sized = self._listing.signature.form.length_input
        own, other = (list(each.inputs[sized].shape) for each in (episodes, donors))
        require(own == other, f"Each episode needs a donor as long as itself, but {sized} is {own} and {other}.")

    def _chunks(self, episodes: Episodes) -> Iterator[slice]:
        size = chunk_size(self._listing, episodes)
        return (slice(start, start + size) for start in range(0, len(episodes), size))


def listing_of(program: Program | str) -> Listing:
    """For the analyses, which also take a program's text."""
    require(
        isinstance(program, Program | str), f"Expected a mechstat.Program or its text, not {type(program).__name__}."
    )
    return parse(program) if isinstance(program, str) else program._listing


def retuned(listing: Listing, constants: Sequence[float]) -> Program:
    """Through its text, so that the constants that are printed are the ones that run."""
    return Program(text_of(with_constants(listing, constants)))
