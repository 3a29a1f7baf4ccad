"""The relations between a destination and a source that a head's formula is built from. They follow from the form."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, product, takewhile

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.core.forms import Labelled, Pairs, Tokens
from mechstat.core.heads import Head

Values = Shaped[Tensor, "#episode #dest #source"]

_FURTHEST_BACK, _FURTHEST_BACK_AMONG_POINTS = 8, 3
_FURTHEST_MATCH_OF_DEST, _FURTHEST_MATCH_OF_SOURCE = 3, 4
# Past this many, tokens and classes get no relation each.
_MOST_SYMBOLS = 8
_FIRST_FEW = ("first", "second", "third")


@dataclass(frozen=True)
class Relation:
    name: str
    #: What a positive coefficient attends to, as in "the previous token". Empty if it is of the destination alone.
    description: str
    compute: Callable[[Scene], Values]
    #: How it changes another relation that it multiplies. One that has this is tried with every other.
    qualifier: str = ""
    #: Whether it needs something of other positions, which only an earlier layer can have gathered.
    gathered: bool = False
    #: An earlier head. The relation is then the mean of `compute` under that head's formula, at the source or,
    #: if it has no description, at the destination.
    via: Head | None = None
    #: Whether it only says where in the sequence the source is.
    positional: bool = False
    #: Whether it needs to know the order of positions, which some models aren't told.
    ordinal: bool = False
    #: Whether it is an algorithm's answer, which no layer computes as written.
    stand_in: bool = False
    #: The name of a relation that says the same but for its sign, and stands for this one where it is a term alone.
    opposite: str = ""

    def values(self, scene: Scene, earlier: Sequence[Float[Tensor, "episode head dest source"]]) -> Values:
        values = self.compute(scene)
        if self.via is None:
            return values
        means = earlier[self.via.layer][:, self.via.head] @ values.mT
        return means.mT if self.description else means


#: A softmax ignores it, and linear attention doesn't.
CONSTANT = Relation("constant", "every position alike", lambda scene: torch.ones(1, 1, 1))


def relations_of(scene: Scene) -> list[Relation]:
    """Of two that fit equally, the earlier is chosen."""
    own = [CONSTANT] if scene.mixing.linear else []
    if isinstance(scene.form, Tokens):
        return [*own, *_positional(scene, _FURTHEST_BACK), *_of_tokens(scene.form)]
    own += _of_points()
    if scene.ends_in_query:
        own += _of_the_query()
    if isinstance(scene.form, Labelled):
        own += _of_labels(scene.form)
    if isinstance(scene.form, Pairs):
        own += _of_responses()
    if scene.interleaved:
        own += _of_roles()
    return [*own, *_positional(scene, _FURTHEST_BACK_AMONG_POINTS)]


def gathered_by(head: Head, relations: Sequence[Relation], linear: bool) -> Iterator[Relation]:
    """What an earlier head has brought to each position, of the labels or responses."""
    for relation in (relation for relation in relations if relation.name in ("label", "y")):
        name = f"{head}_{relation.name}"
        what = f"the {'total' if linear else 'mean'} {relation.name} that {head} gathered"
        yield Relation(name, f"points by {what} there", relation.compute, via=head)
        yield Relation(f"dest_{name}", "", relation.compute, f"times {what} here", via=head)


def _source(function: Callable[[Scene], Tensor]) -> Callable[[Scene], Values]:
    return lambda scene: function(scene).reshape(-1, 1, len(scene.position))


def _dest(function: Callable[[Scene], Tensor]) -> Callable[[Scene], Values]:
    return lambda scene: function(scene).reshape(-1, len(scene.position), 1)


def _positional(scene: Scene, furthest: int) -> list[Relation]:
    # A prefix is known by its tokens.
    of_prefix = {"prefix", *_FIRST_FEW[: scene.n_prefix]}
    return [
        replace(relation, positional=True, ordinal=relation.name not in of_prefix)
        for relation in _of_positions(scene, furthest)
    ]


def _of_positions(scene: Scene, furthest: int) -> Iterator[Relation]:
    for steps in range(furthest + 1):
        description = {0: "itself", 1: "the previous token"}.get(steps, f"the token {steps} back")
        yield Relation(f"back_{steps}", description, partial(_is_back, steps))
    for index, name in enumerate(_FIRST_FEW):
        yield Relation(name, f"the {name} position", _source(partial(_is_at, index)))
    if scene.n_prefix > 1:
        yield Relation("prefix", "the prefix", _source(lambda s: s.among("prefix")))
        yield Relation("after_prefix", "the task's first token", _source(lambda s: s.example == 0))
    yield Relation("log_position", "later positions", _source(lambda s: s.position.log1p()))
    yield Relation("log_distance", "distant positions", lambda s: s.distance.abs().log1p()[None])
    if scene.form.n_queries > 1 and not scene.ends_in_query:
        yield Relation("dest_log_position", "", _dest(lambda s: s.position.log1p()), "more so as the context grows")


def _is_back(steps: int, scene: Scene) -> Values:
    return (scene.distance == steps)[None]


def _is_at(index: int, scene: Scene) -> Tensor:
    return scene.position == index


def _of_tokens(form: Tokens) -> Iterator[Relation]:
    for of_dest, of_source in product(range(_FURTHEST_MATCH_OF_DEST + 1), range(_FURTHEST_MATCH_OF_SOURCE + 1)):
        matched = {0: "this token", 1: "the previous token"}.get(of_dest, f"the token {of_dest} back")
        place = {0: "copies of", 1: "what followed"}.get(of_source, f"what came {of_source} after")
        name, match = f"match_{of_dest}_{of_source}", partial(_match, of_dest, of_source)
        yield Relation(name, f"{place} {matched}", match, gathered=bool(of_dest or of_source))
    for token in range(form.vocab) if form.vocab <= _MOST_SYMBOLS else ():
        is_token = partial(_is_token, token)
        yield Relation(f"token_{token}", f"token {token}", _source(is_token))
        yield Relation(f"from_token_{token}", "", _dest(is_token), f"if this is token {token}")


def run_of_matches(name: str, favoured: Collection[str]) -> tuple[str, list[str]]:
    """The matches that carry this one further back, in words and by name. Empty if there are none."""
    for of_source, place in enumerate(("copies of", "what followed")):
        run = list(takewhile(favoured.__contains__, (f"match_{back}_{back + of_source}" for back in count())))
        if name in run and len(run) > 1:
            return f"{place} the last {len(run)} tokens", run
    return "", []


def _is_token(token: int, scene: Scene) -> Tensor:
    return scene.tokens_back(0) == token


def _match(of_dest: int, of_source: int, scene: Scene) -> Values:
    dest, source = scene.tokens_back(of_dest).float(), scene.tokens_back(of_source).float()
    # In floats throughout, which is ten times faster than making booleans and converting them.
    matches = dest.new_empty(len(scene), *scene.distance.shape)
    # Two missing tokens are no match.
    return torch.eq(dest.masked_fill(dest < 0, -2)[:, :, None], source[:, None], out=matches)


def _of_points() -> Iterator[Relation]:
    yield Relation("dot", "points like this one", lambda s: s.x @ s.x.mT)
    yield Relation("centred_dot", "points like this one after centring", _centred_dot, gathered=True)
    yield Relation("cosine", "points in the direction of this one", _cosine)
    yield Relation("log_norm", "points far from the origin", _source(lambda s: s.log_norm))
    yield Relation("squared_norm", "points very far from the origin", _source(lambda s: s.x.square().sum(-1)))
    yield Relation("log_norm_gap", "points whose norm is unlike this one's", _log_norm_gap)
    yield Relation(
        "centred_squared_norm",
        "points far from the context's mean",
        _source(lambda s: s.centred.square().sum(-1)),
        gathered=True,
    )
    yield Relation("dest_log_norm", "", _dest(lambda s: s.log_norm), "more so the larger this point is")


def _centred_dot(scene: Scene) -> Values:
    """Both points are taken about the mean that the destination sees."""
    return scene.centred @ scene.x.mT - (scene.centred * scene.context_mean).sum(-1, keepdim=True)


def _cosine(scene: Scene) -> Values:
    directions = scene.x / scene.log_norm.exp()[..., None]
    return directions @ directions.mT


def _log_norm_gap(scene: Scene) -> Values:
    sizes, present = scene.log_norm, scene.has_point
    return (sizes[:, :, None] - sizes[:, None]).square() * (present[:, None] & present)


def _of_the_query() -> Iterator[Relation]:
    yield Relation("query", "the query", _source(lambda s: s.among("query")), positional=True)
    yield Relation(
        "context", "the context", _source(lambda s: s.among("context")), "only in the context", opposite="query"
    )
    yield Relation("from_query", "", _dest(lambda s: s.among("query")), "if this is the query")
    yield Relation("from_context", "", _dest(lambda s: s.among("context")), "if this is in the context")


def _of_labels(form: Labelled) -> Iterator[Relation]:
    yield Relation("same_label", "examples of this one's class", lambda s: s.labels @ s.labels.mT)
    if form.n_classes == 2:
        yield Relation("label", "class 1 relative to class 0", _source(lambda s: s.sign), "signed by their label")
        yield Relation("dest_label", "", _dest(lambda s: s.sign), "signed by this example's label")
    elif form.n_classes <= _MOST_SYMBOLS:
        for label in range(form.n_classes):
            yield Relation(f"label_{label}", f"class {label}", _source(partial(_has_label, label)), f"in class {label}")


def _has_label(label: int, scene: Scene) -> Tensor:
    return scene.labels[..., label]


def _of_responses() -> Iterator[Relation]:
    yield Relation(
        "whitened_dot",
        "points like this one after whitening",
        lambda s: s.between_positions(s.whitened_dots),
        gathered=True,
        stand_in=True,
    )
    yield Relation("y", "large responses", _source(lambda s: s.y), "weighted by their response")
    yield Relation("squared_y", "responses far from zero", _source(lambda s: s.y.square()))
    yield Relation("dest_y", "", _dest(lambda s: s.y), "weighted by this point's response")
    yield Relation(
        "residual",
        "surprisingly large responses",
        _source(lambda s: s.residual),
        "weighted by their residual",
        gathered=True,
        stand_in=True,
    )


def _of_roles() -> Iterator[Relation]:
    yield Relation("y_token", "y tokens", _source(lambda s: s.among("y")), "only y tokens")
    yield Relation("x_token", "x tokens", _source(lambda s: ~s.among("y")), "only x tokens", opposite="y_token")
    yield Relation("from_y", "", _dest(lambda s: s.among("y")), "if this is a y token")
    yield Relation("from_x", "", _dest(lambda s: ~s.among("y")), "if this is an x token")
