"""Running a draft on a drill, in all its variants at once.

A value at stage s has the variants that can have changed it: the clean one, and one for each depth before s. At the
last stage it has only the positions at which the output is wanted.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Drill, Values, partners
from mechstat.analysis.decompile.search.expressions import ONE, Expr, depth_of, relation
from mechstat.analysis.decompile.search.rewriting import DEST, SOURCE, VALUE
from mechstat.programs.functions import fading_band

Scores = Float[Tensor, "#variant #episode dest source"]

_HIDDEN = -1e9
_FUNCTIONS: Mapping[str, Callable[..., Values]] = {
    "product": torch.mul,
    "dot": lambda a, b: (a * b).sum(2, keepdim=True),
    "shift": lambda vector, steps: vector.roll(steps, 2),
    "coordinate": lambda vector, index: vector[:, :, index : index + 1],
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "square": torch.square,
    "log": torch.log,
    "rsqrt": torch.rsqrt,
    "above": lambda vector, reach: fading_band(vector.shape[2], reach[:1, :, 0, 0]).mT @ vector,
    "below": lambda vector, reach: fading_band(vector.shape[2], reach[:1, :, 0, 0]) @ vector,
}


class Trial:
    """Args:
    constants: One for each slot. Each episode may have its own, so that one pass backwards gives each its gradient.
    """

    def __init__(self, draft: Draft, drill: Drill, constants: Float[Tensor, "#episode slot"] | None = None) -> None:
        self.draft, self.drill = draft, drill
        self._constants = {} if constants is None else dict(zip(draft.slots, constants.T[..., None, None], strict=True))
        self._values: dict[tuple[Expr, int], Values] = {}
        self._weights: dict[Expr, Scores] = {}
        self._scores: dict[Expr, Scores] = {}

    @cached_property
    def output(self) -> Float[Tensor, "variant episode query out"]:
        values = self.value(self.draft.output, self.draft.last_stage)
        return values.mT.expand(*self.drill.outputs.shape)

    def value(self, expr: Expr, stage: int) -> Values:
        if (expr, stage) not in self._values:
            if stage > self._home(expr):
                self._values[expr, stage] = self._carried(self.value(expr, stage - 1), stage)
            else:
                self._values[expr, stage] = self._made(self._computed(expr, stage), stage)
        return self._values[expr, stage]

    def whole(self, values: Values, stage: int) -> Values:
        """With no axis left to broadcast."""
        n_positions = len(self.drill.wanted) if stage == self.draft.last_stage else self.drill.n_positions
        return values.expand(self.n_variants(stage), len(self.drill), -1, n_positions)

    def n_variants(self, stage: int) -> int:
        return 1 if self.drill.swapped is None else stage + 1

    def score(self, score: Expr) -> Scores:
        """Hidden sources score far below all others, or 0 in a linear gather."""
        return self.summed_terms(score) * self.visible(score) if self.draft.linear else self.summed_terms(score)

    def summed_terms(self, score: Expr) -> Scores:
        """A linear gather's sources are hidden only after this, so the gradient here is 0 at those."""
        if score not in self._scores:
            self._scores[score] = self._scored(score)
        return self._scores[score]

    def at_dests(self, values: Values, score: Expr) -> Values:
        """The last layer is only needed where the output is."""
        return self._at_wanted(values) if self._is_last(score) else values

    def related(self, expr: Expr, score: Expr) -> Float[Tensor, "dest source"]:
        key, drill = (expr, self._is_last(score)), self.drill
        if key not in drill.cache:
            sources = torch.arange(drill.n_positions)
            dests = drill.wanted if self._is_last(score) else sources
            drill.cache[key] = _relation(expr, dests[:, None], sources, drill.causal).float()
        return drill.cache[key]

    def visible(self, score: Expr) -> Float[Tensor, "dest source"]:
        return self.related(relation("visible", self.draft.window_of(score) or self.drill.n_positions), score)

    def _is_last(self, score: Expr) -> bool:
        return depth_of(score) == self.draft.last_stage - 1

    def _home(self, expr: Expr) -> int:
        """The stage at which it is computed."""
        return self.draft.level(expr)

    def _made(self, values: Values, stage: int) -> Values:
        return values

    def _read(self, expr: Expr, score: Expr, role: str) -> Values:
        return self.value(expr, depth_of(score))

    def _carried(self, values: Values, stage: int) -> Values:
        """To the next stage, whose new variant is the same as the clean one."""
        if stage == self.draft.last_stage:
            values = self._at_wanted(values)
        return values if len(values) == 1 else torch.cat([values, values[:1]])

    def _at_wanted(self, values: Values) -> Values:
        return values if values.shape[-1] == 1 else values.index_select(-1, self.drill.wanted)

    def _computed(self, expr: Expr, stage: int) -> Values:
        match expr.operation:
            case "fixed":
                return torch.tensor(expr.details, dtype=torch.float32).view(1, 1, -1, 1)
            case "given" | "at":
                positions = torch.arange(self.drill.n_positions).view(1, 1, 1, -1)
                values = (positions == expr.details[0]).float() if expr.operation == "at" else self.drill.inputs[expr]
                return self._at_wanted(values) if stage == self.draft.last_stage else values
            case "gathered":
                return self._gathered(*expr.arguments)
            case "sum" | "proposed":
                terms = self._terms(expr) if expr.operation == "sum" else zip(expr.arguments, expr.details, strict=True)
                total = torch.zeros(1, 1, expr.width, 1)
                for term, constant in terms:
                    total = _plus(total, self.value(term, stage), constant)
                return total
        return _FUNCTIONS[expr.operation](*(self.value(argument, stage) for argument in expr.arguments), *expr.details)

    def _terms(self, owner: Expr) -> list[tuple[Expr, Tensor | float]]:
        return [(term, self._constants.get((owner, term), own)) for term, own in self.draft.sums[owner].items()]  # type: ignore[call-overload]

    def _gathered(self, score: Expr, value: Expr) -> Values:
        if score not in self._weights:
            self._weights[score] = self.score(score) if self.draft.linear else self.score(score).softmax(-1)
        values = self._read(value, score, VALUE).expand(-1, -1, -1, self.drill.n_positions)
        means = values @ self._weights[score].mT
        if self.drill.swapped is None:
            return means
        n_episodes = len(self.drill)
        means = means.expand(depth_of(score) + 1, n_episodes, -1, -1)
        takes_from = partners(n_episodes).where(self.drill.swapped[score], torch.arange(n_episodes))
        return torch.cat([means, means[:1].index_select(1, takes_from)])

    def _scored(self, score: Expr) -> Scores:
        visible = self.visible(score)
        n_dests, n_sources = visible.shape
        total = (torch.zeros_like(visible) if self.draft.linear else _HIDDEN * (1 - visible))[None, None]
        # Terms that differ only at the destination are added there, which is far cheaper than over pairs.
        by_source: dict[Expr, Values] = {}
        by_relation: dict[Expr, Values] = {}
        for term, constant in self._terms(score):
            dest, source, related = term.arguments
            sums, key = (by_source, source) if related == ONE else (by_relation, related)
            value = self._read(dest, score, DEST)
            sums[key] = _plus(sums[key], value, constant) if key in sums else value * constant
        if by_relation:
            gates = self.at_dests(_joined(list(by_relation.values())), score)
            total = total + _weighted(gates, torch.stack([self.related(related, score) for related in by_relation]))
        if by_source:
            queries = self.at_dests(_joined(list(by_source.values())), score).expand(-1, -1, -1, n_dests)
            keys = _joined([self._read(source, score, SOURCE) for source in by_source]).expand(-1, -1, -1, n_sources)
            total = total + queries.mT @ keys
        return total


class ExposedTrial(Trial):
    """A trial in which every use of a value has a whole tensor of its own, whose gradient can be asked for."""

    def __init__(self, draft: Draft, drill: Drill, constants: Float[Tensor, "episode slot"]) -> None:
        super().__init__(draft, drill, constants)
        self._uses: dict[tuple[Expr, Expr, str], Values] = {}

    def as_read(self, expr: Expr, score: Expr, role: str) -> Values:
        return self._uses[expr, score, role]

    def _home(self, expr: Expr) -> int:
        return self.draft.level(expr) if expr.operation == "gathered" else self.draft.stages[expr]

    def _made(self, values: Values, stage: int) -> Values:
        return _tracked(self.whole(values, stage))

    def _read(self, expr: Expr, score: Expr, role: str) -> Values:
        if (expr, score, role) not in self._uses:
            self._uses[expr, score, role] = _tracked(super()._read(expr, score, role))
        return self._uses[expr, score, role]

    def _carried(self, values: Values, stage: int) -> Values:
        if stage == self.draft.last_stage:
            values = self._at_wanted(values)
        return self._made(values if self.drill.swapped is None else torch.cat([values, values[:1]]), stage)

    def _scored(self, score: Expr) -> Scores:
        return _tracked(super()._scored(score).expand(self.n_variants(depth_of(score)), len(self.drill), -1, -1))


def _tracked(values: Tensor) -> Tensor:
    return values.view_as(values) if values.requires_grad else values.detach().requires_grad_()


def _plus(total: Values, term: Values, constant: Tensor | float) -> Values:
    return total.addcmul(term, constant) if isinstance(constant, Tensor) else total.add(term, alpha=constant)


def _joined(parts: Sequence[Values]) -> Values:
    variants, episodes, _, positions = (max(sizes) for sizes in zip(*(part.shape for part in parts), strict=True))
    return torch.cat([part.expand(variants, episodes, -1, positions) for part in parts], 2)


def _weighted(gates: Values, relations: Float[Tensor, "relation dest source"]) -> Scores:
    if gates.shape[-1] == 1:
        return (gates[..., 0] @ relations.flatten(1)).unflatten(-1, relations.shape[1:])
    return torch.einsum("verd,rds->veds", gates, relations)


def _relation(expr: Expr, dests: Tensor, sources: Tensor, causal: bool) -> Tensor:
    match expr.details:
        case ("back", offset):
            return dests - sources == offset
        case ("mirror", total):
            return dests + sources == total
        case ("distance",):
            return (dests - sources).abs()
        case ("log distance",):
            return (dests - sources).abs().log1p()
    _, window = expr.details
    return ((dests >= sources) | (not causal)) & ((dests - sources).abs() < window)
