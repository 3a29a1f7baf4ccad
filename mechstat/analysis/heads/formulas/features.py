"""The features of a source that a head's values are fitted as a linear map of. They follow from the form."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.core.forms import Labelled, Pairs, Tokens
from mechstat.core.heads import Head

Columns = Float[Tensor, "episode position column"]
#: For each earlier layer, what its heads gather under their formulas.
Gathered = Sequence[Float[Tensor, "episode position head d_head"]]
#: A few numbers for each token, to use in the place of its one-hot vector.
Codes = Float[Tensor, "token column"]

_FURTHEST_BACK = 4
# Past this many tokens, their pairs are too many to be a feature.
_MOST_TOKENS_PAIRED = 8


@dataclass(frozen=True)
class Feature:
    name: str
    #: Ends the words "It reads", and speaks of the positions attended to.
    description: str
    compute: Callable[[Scene, Gathered], Columns]
    #: Whether it is of neighbouring positions, which only an earlier layer can have gathered.
    gathered: bool = False
    #: Whether it needs to know the order of positions, which some models aren't told.
    ordinal: bool = False


def _local(name: str, description: str, function: Callable[[Scene], Tensor]) -> Feature:
    def compute(scene: Scene, gathered: Gathered) -> Columns:
        values = function(scene).float()
        return (values if values.ndim == 3 else values.reshape(-1, len(scene.position), 1)).expand(len(scene), -1, -1)

    return Feature(name, description, compute)


def _roles(scene: Scene) -> Columns:
    """Which kind of position this is. The first is a kind of its own, since a head can use it as a sink."""
    kinds = [scene.position >= 0, scene.position == 0, scene.among("y"), scene.among("prefix")]
    if scene.ends_in_query:
        kinds[1] = scene.among("query")
    return torch.stack(kinds, -1)[None]


#: Every head has it, as a regression has an intercept.
ROLE = _local("role", "the kind of position", _roles)


def features_of(scene: Scene, codes: Codes | None = None) -> list[Feature]:
    position = _local(
        "position", "their positions", lambda s: torch.stack([s.position.log1p(), 1 / (1 + s.position)], -1)[None]
    )
    position = replace(position, ordinal=True)
    if isinstance(scene.form, Tokens):
        return [*_of_tokens(torch.eye(scene.form.vocab) if codes is None else codes), position]
    return [*_of_points(scene), position]


def gathered_by(head: Head) -> Feature:
    return Feature(str(head), f"what {head} gathered", lambda scene, gathered: gathered[head.layer][:, :, head.head])


def _of_tokens(codes: Codes) -> Iterator[Feature]:
    # The first row is for a position that has no such token.
    table = F.pad(codes, (0, 0, 1, 0))
    yield _local("token", "their tokens", partial(_token, table, 0))
    for steps in range(1, _FURTHEST_BACK + 1):
        description = "the tokens before them" if steps == 1 else f"the tokens {steps} before them"
        yield replace(_local(f"token_back_{steps}", description, partial(_token, table, steps)), gathered=True)
    if len(codes) <= _MOST_TOKENS_PAIRED:
        pair = _local("token_pair", "their tokens and those before, jointly", partial(_token_pair, table))
        yield replace(pair, gathered=True)


def _token(table: Codes, steps: int, scene: Scene) -> Columns:
    return table[scene.tokens_back(steps) + 1]


def _token_pair(table: Codes, scene: Scene) -> Columns:
    return _outer(_token(table, 0, scene), _token(table, 1, scene))


def _outer(a: Columns, b: Columns) -> Columns:
    return (a[..., None] * b[..., None, :]).flatten(2)


def _by_role(scene: Scene, values: Columns) -> Columns:
    """The query, or a y token, may be embedded otherwise than the rest, and so gets a map of its own."""
    special = scene.among("y") if scene.interleaved else scene.among("query") & scene.ends_in_query
    return _outer(torch.stack([~special, special], -1)[None], values)


def _sizes(scene: Scene) -> Columns:
    size = scene.log_norm
    return torch.stack([size, size.square()], -1)


def _of_points(scene: Scene) -> Iterator[Feature]:
    yield _local("x", "their points", lambda s: _by_role(s, s.x))
    yield _local("log_norm", "their log norms", lambda s: _by_role(s, _sizes(s)))
    if isinstance(scene.form, Labelled):
        yield _local("label", "their labels", lambda s: s.labels)
        yield _local("label_x", "their labels times their points", lambda s: _outer(s.labels, s.x))
        yield _local("label_log_norm", "their labels times their log norms", lambda s: _outer(s.labels, _sizes(s)))
    if isinstance(scene.form, Pairs):
        yield _local("y", "their responses", lambda s: s.y)
        yield _local("y_x", "their responses times their points", lambda s: s.y[..., None] * s.x)
