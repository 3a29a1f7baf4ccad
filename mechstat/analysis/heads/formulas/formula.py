"""A head's pattern as a formula, and a model's formulas together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.mixing import Mixing
from mechstat.analysis.engine.study import Study
from mechstat.analysis.heads.formulas.relations import Relation, Values
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.core.episodes import Episodes
from mechstat.core.heads import Head
from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Edits, constants
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

#: A product of relations.
Term = tuple[Relation, ...]
Patterns = Float[Tensor, "episode head dest source"]


def heads_of(model: Subject) -> list[Head]:
    return [Head(layer, head) for layer in range(model.shape.n_layers) for head in range(model.shape.n_heads)]


def term_name(term: Term) -> str:
    return " * ".join(relation.name for relation in term)


@dataclass(frozen=True, eq=False)
class Formula:
    """The pattern softmax(Σ coefficient · term), or under linear attention the sum itself. With no terms it is what
    we call even attention.
    """

    terms: tuple[Term, ...] = ()
    #: While a fit asks for each episode's own gradient, each episode has its own copy.
    coefficients: Float[Tensor, "*episode term"] = field(default_factory=lambda: torch.zeros(0))

    @property
    def relations(self) -> list[Relation]:
        return [factor for term in self.terms for factor in term]

    def only(self, indices: Sequence[int]) -> "Formula":
        """With these of its terms, in this order."""
        return Formula(tuple(self.terms[index] for index in indices), self.coefficients[..., list(indices)])

    def pattern(self, scene: Scene, layer: int, earlier: Sequence[Patterns]) -> Float[Tensor, "episode dest source"]:
        values = {relation: relation.values(scene, earlier) for relation in set(self.relations)}
        return _pattern(self, scene, layer, values)


@dataclass(frozen=True, eq=False)
class Formulas:
    """A formula for every head's pattern."""

    model: Subject = field(repr=False)
    mixing: Mixing = field(repr=False)
    by_head: Mapping[Head, Formula] = field(repr=False)

    @classmethod
    def even(cls, study: Study) -> Self:
        """With no terms in any head."""
        return cls(study.model, study.mixing, {})

    def patterns(self, episodes: Episodes) -> Float[Tensor, "layer episode head dest source"]:
        """From the inputs alone. The model is not run."""
        return self.model.in_chunks(lambda some: torch.stack(self.by_layer(self.scene(some)), 1), episodes).movedim(
            1, 0
        )

    def predict(self, episodes: Episodes) -> Prediction:
        """The model's prediction with every pattern replaced by its formula."""
        return self.model.in_chunks(
            lambda some: self.model.run(some, self.edits(self.scene(some)), trim=True), episodes
        )

    def scene(self, episodes: Episodes) -> Scene:
        self.model.to_tokens(episodes[:1])  # refuses episodes that the model couldn't take
        episodes = episodes.replace(**{name: 0 * episodes.inputs[name] for name in self.model.encoding.unseen_inputs})
        return Scene(self.model.encoding.form, self.model.layout(episodes), self.mixing, episodes)

    def by_layer(self, scene: Scene, n_layers: int | None = None) -> list[Patterns]:
        """Of all layers, or of the first few."""
        shape, patterns = self.model.shape, list[Patterns]()
        values: dict[Relation, Values] = {}
        for layer in range(shape.n_layers)[:n_layers]:
            formulas = [self.by_head.get(Head(layer, head), Formula()) for head in range(shape.n_heads)]
            needed = {factor for formula in formulas for factor in formula.relations}
            values |= {relation: relation.values(scene, patterns) for relation in needed - values.keys()}
            patterns.append(torch.stack([_pattern(formula, scene, layer, values) for formula in formulas], 1))
        return patterns

    def edits(self, scene: Scene) -> Edits:
        return as_edits(self.model, "pattern", self.by_layer(scene))

    def changed(self, others: Mapping[Head, Formula]) -> Self:
        """With other formulas in some heads. A head with no terms isn't listed."""
        if not others:
            return self
        return replace(self, by_head={head: each for head, each in {**self.by_head, **others}.items() if each.terms})

    def with_coefficients(self, coefficients: Float[Tensor, "*episode coefficient"]) -> Self:
        """All the heads' coefficients side by side, in the order of `by_head`."""
        parts = coefficients.split([len(formula.terms) for formula in self.by_head.values()], -1)
        pairs = zip(self.by_head.items(), parts, strict=True)
        return replace(self, by_head={head: Formula(formula.terms, part) for (head, formula), part in pairs})


def as_edits(model: Subject, kind: str, by_layer: Sequence[Tensor]) -> Edits:
    return constants({Site(kind, layer): value.to(model.backend.parameter) for layer, value in enumerate(by_layer)})


def product_of(factors: Iterable[Tensor]) -> Tensor:
    """The smallest first, so that it is spread over episodes and positions as late as can be."""
    return reduce(torch.mul, sorted((factor.float() for factor in factors), key=Tensor.numel))


def _pattern(
    formula: Formula, scene: Scene, layer: int, values: Mapping[Relation, Values]
) -> Float[Tensor, "episode dest source"]:
    products = [product_of(values[factor] for factor in term) for term in formula.terms]
    coefficients, scores = torch.atleast_2d(formula.coefficients.float()), scene.even_scores(layer)
    # Those that are the same in every episode are summed by one product of matrices.
    if fixed := [index for index, each in enumerate(products) if each.shape[0] == 1]:
        stacked = torch.cat([products[index].expand_as(scores) for index in fixed])
        scores = torch.addmm(scores.flatten(), coefficients[:, fixed], stacked.flatten(1)).view(-1, *scores.shape[1:])
    for index, each in enumerate(products):
        if index not in fixed:
            scores = torch.addcmul(scores, coefficients[:, index, None, None], each)
    return (scores * scene.visible(layer) if scene.mixing.linear else scores.softmax(-1)).expand(len(scene), -1, -1)
