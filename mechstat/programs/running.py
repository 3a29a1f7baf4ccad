"""Running a listing on a batch of episodes, differentiably in its constants."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError
from mechstat.core.memory import PIECE, require_memory
from mechstat.core.outputs import Prediction
from mechstat.programs.functions import FUNCTIONS, Value, join
from mechstat.programs.listing import OUTPUT, Gather, Line, Listing
from mechstat.programs.nodes import DISTANCE, Name, Node, Number
from mechstat.programs.terms import ONE

Scores = Float[Tensor, "#episode dest source"]
#: Each episode may have its own copy, so that one backward pass gives each episode's gradient.
Constants = Float[Tensor, "#episode constant"]
#: The gathers that take a donor's values, each with the episodes in which it does.
Swaps = Mapping[Gather, Bool[Tensor, " #episode"]]

EVERY_EPISODE = torch.tensor([True])
# About how many arrays as large as its scores a gather holds at once.
_COPIES_OF_SCORES = 4


@dataclass(frozen=True, eq=False)
class Setting:
    """All that a run starts from."""

    listing: Listing
    inputs: Mapping[str, Value]
    n_episodes: int
    constants: Constants
    #: The positions at which the output is wanted.
    wanted: Int[Tensor, " row"]

    @classmethod
    def of(
        cls,
        listing: Listing,
        episodes: Episodes,
        queries: slice | list[int] | None = slice(None),
        constants: Constants | None = None,
    ) -> Self:
        """With `queries=None`, every variable is computed at every position. The constants set the precision."""
        if constants is None:
            constants = torch.tensor([listing.constants], dtype=torch.float64)
        inputs = listing.signature.placed(episodes.inputs, constants.dtype)
        positions = torch.arange(inputs["position"].shape[1])
        wanted = positions if queries is None else positions[listing.signature.queries][queries]
        return cls(listing, inputs, len(episodes), constants, wanted)

    @cached_property
    def positions(self) -> Int[Tensor, " position"]:
        return torch.arange(self.inputs["position"].shape[1])

    @cached_property
    def offsets(self) -> Int[Tensor, " offset"]:
        """A destination's position less a source's, from the largest down to the most negative."""
        return torch.arange(len(self.positions) - 1, -len(self.positions), -1)

    def mask(self, gather: Gather) -> Float[Tensor, "1 offset 1"]:
        """What hides the sources that a destination may not see from its softmax."""
        hidden = ~self._in_sight(gather, self.offsets)
        return self.constants.new_zeros(1, len(hidden), 1).masked_fill(hidden[:, None], -math.inf)

    @cached_property
    def numbers(self) -> Sequence[Value]:
        """By slot. They are taken apart in one step, since each step costs a whole array on the way back."""
        return self.constants[:, None, :, None].unbind(2)

    def rows_of(self, line: Line) -> Int[Tensor, " row"]:
        """The positions at which a line is computed."""
        return self.positions if line.names[0] in self.listing.seen_from_elsewhere else self.wanted

    def visible(self, gather: Gather) -> Bool[Tensor, "dest source"]:
        return self._in_sight(gather, self.rows_of(gather)[:, None] - self.positions)

    def _in_sight(self, gather: Gather, offsets: Int[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
        is_near = offsets.abs() < (gather.window or len(self.positions))
        return is_near & (offsets >= 0) if self.listing.signature.causal else is_near


class Run:
    """The value of every variable.

    Args:
        keep_scores: Whether to keep each bound gather's scores, which are far larger than its values.
    """

    def __init__(self, setting: Setting, keep_scores: bool = False) -> None:
        self.setting, self._keep_scores = setting, keep_scores
        self.values: dict[str, Value] = dict(setting.inputs)
        #: Hidden sources have -inf, or 0 in a linear gather.
        self.scores: dict[Gather, Scores] = {}

    @classmethod
    def of(cls, setting: Setting, keep_scores: bool = False) -> Self:
        run = cls(setting, keep_scores)
        for line in setting.listing.lines:
            run._compute(line)
        return run

    def swapped(self, donor: "Run", swaps: Swaps) -> "Run":
        """With some gathers taking the values that they have in another run. What they don't reach is reused."""
        run, changed = Run(self.setting), set[str]()
        run.values |= self.values
        for line in self.setting.listing.lines:
            chosen = swaps.get(line) if isinstance(line, Gather) else None
            is_reached = not changed.isdisjoint(self.setting.listing.reads[line.names])
            if is_reached and (chosen is None or not chosen.all()):
                run._compute(line)
            if chosen is not None:
                for name in line.names:
                    run.values[name] = donor.values[name].where(chosen[:, None, None], run.values[name])
            if is_reached or chosen is not None:
                changed.update(line.names)
        return run

    @property
    def output(self) -> Prediction:
        wanted = self.setting.wanted
        return self._read(OUTPUT, wanted).expand(self.setting.n_episodes, len(wanted), -1)

    def checked_output(self, allow_infinite: bool = False) -> Prediction:
        """The output, or an error that names the line at which it first stopped being a number."""
        output = self.output
        if not (output.isnan() if allow_infinite else ~output.isfinite()).any():
            return output
        for line in reversed(list(self.setting.listing.feeding(OUTPUT))):
            for name in line.names:
                if not self.values[name].isfinite().all():
                    raise MechstatError(
                        f"line {line.margin.number}: `{name}` is NaN or infinite on some episodes. "
                        "Look for a division by 0, or a log or a root of what isn't positive."
                    )
        raise AssertionError("The output is itself a variable.")

    def _compute(self, line: Line) -> None:
        if not isinstance(line, Gather):
            self.values[line.name] = self._at(line.value, self.setting.rows_of(line))
            return
        scores, everywhere = self._scores(line), self.setting.positions
        if self._keep_scores and line.heads:
            self.scores[line] = scores
        values = join(*(self._at(value, everywhere) for value in line.values)).expand(-1, len(everywhere), -1)
        gathered = (scores if line.linear else scores.softmax(-1)) @ values
        self.values.update(zip(line.names, gathered.split([value.width for value in line.values], -1), strict=True))

    def _scores(self, gather: Gather) -> Scores:
        setting = self.setting
        dests, sources = setting.rows_of(gather), setting.positions
        # The biases and the mask are summed by offset, before they are spread over all pairs of positions.
        mask = setting.mask(gather)
        bias = torch.zeros_like(mask) if gather.linear else mask
        for term in gather.terms:
            if term.is_bias:
                bias = bias + self._at(term.offset, setting.offsets)
        scores = self._spread(bias, dests)
        # All the plain products are one product of matrices.
        if products := [term for term in gather.terms if term.offset == ONE and not term.is_bias]:
            queries = join(*(self._at(term.dest, dests) for term in products))
            keys = join(*(self._at(term.source, sources) for term in products))
            scores = scores + _pairwise(queries, keys)
        for term in gather.terms:
            if term.offset != ONE and not term.is_bias:
                product = _pairwise(self._at(term.dest, dests), self._at(term.source, sources))
                scores = scores.addcmul(product, self._spread(self._at(term.offset, setting.offsets), dests))
        return scores.where(setting.visible(gather), 0) if gather.linear else scores

    def _at(self, node: Node, rows: Int[Tensor, " row"]) -> Value:
        return evaluate(node, lambda leaf: self._leaf(leaf, rows))

    def _spread(self, by_offset: Value, dests: Int[Tensor, " dest"]) -> Scores:
        n_positions = len(self.setting.positions)
        return by_offset[..., 0].unfold(1, n_positions, 1).index_select(1, n_positions - 1 - dests)

    def _leaf(self, node: Node, rows: Int[Tensor, " row"]) -> Value:
        if isinstance(node, Number) and node.slot is not None:
            return self.setting.numbers[node.slot]
        if isinstance(node, Name) and node.name in self.values:
            return self._read(node.name, rows)
        return fixed_value(node, rows, self.setting.constants.dtype)

    def _read(self, name: str, rows: Int[Tensor, " row"]) -> Value:
        """`rows` is the setting's own `positions` or `wanted`, and a variable is held at one of those two."""
        value, setting = self.values[name], self.setting
        is_held_everywhere = name in setting.inputs or name in setting.listing.seen_from_elsewhere
        if rows is setting.wanted and is_held_everywhere and value.shape[1] > 1:
            return value.index_select(1, rows)
        return value


def _pairwise(queries: Value, keys: Value) -> Scores:
    # For numbers, broadcasting is several times faster than a product of matrices.
    return queries * keys.mT if queries.shape[-1] == 1 else queries @ keys.mT


def evaluate(node: Node, leaf: Callable[[Node], Value]) -> Value:
    """`leaf` gives the value of a number, a name, or a function of the positions."""
    if isinstance(node, Number | Name) or (compute := FUNCTIONS[node.function].compute) is None:
        return leaf(node)
    return compute(*(evaluate(argument, leaf) for argument in node.arguments), *node.indices)


def fixed_value(node: Node, rows: Int[Tensor, " row"], dtype: torch.dtype = torch.float64) -> Value:
    """Of a leaf that no episode changes. The rows are positions or, for a relation, offsets."""
    if isinstance(node, Number):
        return torch.full((1, 1, 1), node.value, dtype=dtype)
    column = rows.to(dtype).view(1, -1, 1)
    if node == DISTANCE:
        return column.abs()
    # What is left is first, at(k) and back(k).
    return (column == (0 if isinstance(node, Name) else node.indices[0])).to(dtype)


def chunk_size(listing: Listing, episodes: Episodes, keep_scores: bool = False) -> int:
    """How many such episodes to run at once."""
    signature = listing.signature
    n_positions = signature.n_positions(episodes.inputs[signature.form.length_input].shape[1])
    n_scores = _COPIES_OF_SCORES * bool(listing.gathers) + keep_scores * len(listing.bound)
    size = n_positions * (n_scores * n_positions + listing.footprint)
    require_memory(8 * size, f"One episode of {n_positions:,} positions", "Use shorter episodes.")
    return max(1, PIECE // size)
