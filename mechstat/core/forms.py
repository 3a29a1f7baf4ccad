"""The forms that a task's inputs can take. Each form has one encoding in `mechstat.transformer`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor

from mechstat.core.errors import MechstatError, require, whole_number


@dataclass(frozen=True)
class Form(ABC):
    #: The size that may vary from one task to another under the same weights, or the same program.
    length_field: ClassVar[str]
    #: The input whose second axis gives that length.
    length_input: ClassVar[str]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, whole_number(f"{type(self).__name__}'s {name}", value, 1))

    @property
    @abstractmethod
    def n_queries(self) -> int: ...

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each input's shape, without the episode axis."""

    def with_length(self, length: int) -> Self:
        return replace(self, **{self.length_field: length})

    def sized_for(self, inputs: Mapping[str, Tensor]) -> Self:
        """At the length that these inputs have."""
        sized = inputs.get(self.length_input)
        if sized is None or sized.ndim < 2:
            return self  # whose check says what is wrong
        return self.with_length(sized.shape[1])

    def symbols(self) -> dict[str, int]:
        """For each input that holds class indices, how many classes there are."""
        return {}

    def unseen(self, query: int) -> dict[str, int]:
        """For each input, the index along its sequence from which a query must not look."""
        return dict.fromkeys(self.shapes(), query + 1)

    def check(self, inputs: Mapping[str, Tensor]) -> None:
        for name, shape in self.shapes().items():
            require(name in inputs, f"{self} needs the input {name!r}; the episodes have {list(inputs)}.")
            value = inputs[name]
            if value.shape[1:] != shape:
                raise MechstatError(
                    f"Input {name!r} has shape {list(value.shape)} but {self} needs "
                    f"[episodes, {', '.join(map(str, shape))}]."
                )
            check_values(f"Input {name!r}", value, self.symbols().get(name))


def check_values(what: str, values: Tensor, n_classes: int | None) -> None:
    """Refuse values that aren't finite or, given `n_classes`, aren't class indices."""
    if values.is_floating_point():
        require(values.isfinite().all(), f"{what} holds NaN or infinite values. Remove those episodes.")
    if n_classes is not None:
        valid = (values >= 0) & (values < n_classes) & (values == values.long())
        require(valid.all(), f"{what} must hold whole numbers from 0 to {n_classes - 1}.")


@dataclass(frozen=True)
class Labelled(Form):
    """Labelled examples `context_x` and `context_y`, then one `query_x` to classify."""

    dim: int
    n_context: int
    n_classes: int = 2

    length_field, length_input = "n_context", "context_y"

    @property
    def n_queries(self) -> int:
        return 1

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"context_x": (self.n_context, self.dim), "context_y": (self.n_context,), "query_x": (self.dim,)}

    def symbols(self) -> dict[str, int]:
        return {"context_y": self.n_classes}

    def unseen(self, query: int) -> dict[str, int]:
        return {}


@dataclass(frozen=True)
class Tokens(Form):
    """A sequence of `tokens`. Query t sees tokens 0 to t."""

    vocab: int
    length: int

    length_field, length_input = "length", "tokens"

    @property
    def n_queries(self) -> int:
        return self.length

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"tokens": (self.length,)}

    def symbols(self) -> dict[str, int]:
        return {"tokens": self.vocab}


@dataclass(frozen=True)
class Vectors(Form):
    """A sequence of real vectors `x`. Query t sees vectors 0 to t."""

    dim: int
    length: int

    length_field, length_input = "length", "x"

    @property
    def n_queries(self) -> int:
        return self.length

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": (self.length, self.dim)}


@dataclass(frozen=True)
class Pairs(Form):
    """A sequence of vectors `x` with real responses `y`. Query t sees `x[:t+1]` and `y[:t]`."""

    dim: int
    n_points: int

    length_field, length_input = "n_points", "y"

    @property
    def n_queries(self) -> int:
        return self.n_points

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"x": (self.n_points, self.dim), "y": (self.n_points,)}

    def unseen(self, query: int) -> dict[str, int]:
        return {"x": query + 1, "y": query}


FORMS: Mapping[str, type[Form]] = {"labelled": Labelled, "tokens": Tokens, "vectors": Vectors, "pairs": Pairs}
