"""One encoding per input form: what sits at which position of our model's sequence."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, Unavailable, require
from mechstat.core.forms import Form, Labelled, Pairs, Tokens, Vectors
from mechstat.core.outputs import Output
from mechstat.core.task import Task
from mechstat.subject.backend import Encoding
from mechstat.subject.layout import Layout, standard_layout
from mechstat.transformer.config import Architecture
from mechstat.transformer.embeddings import Inputs, LinearEmbed, Prompt, Table, TokenEmbed

FormT = TypeVar("FormT", bound=Form)
#: For each parameter of the embedding, the positions at which its features are present, and their values.
Placement = Mapping[str, tuple[slice, Any]]

_ALL, _CONTEXT, _QUERY = slice(None), slice(-1), slice(-1, None)
_EVEN, _ODD = slice(0, None, 2), slice(1, None, 2)


class FormEncoding(Encoding, Generic[FormT]):
    form: FormT

    def __init__(self, form: FormT, output: Output, architecture: Architecture) -> None:
        self.form, self.output, self.architecture = form, output, architecture
        self.n_ctx = architecture.n_ctx or self.layout_of(form).n_positions

    @abstractmethod
    def layout_of(self, form: FormT) -> Layout: ...

    @abstractmethod
    def make_embed(self) -> TokenEmbed | LinearEmbed: ...

    @abstractmethod
    def feature_names(self) -> list[str]:
        """A name for each row of the embedding's table."""

    @abstractmethod
    def _encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Inputs: ...

    def label_directions(self, table: Table) -> Float[Tensor, "label d_model"]:
        raise Unavailable("This model's inputs hold no labels, so there is no label direction to follow.")

    def layout(self, episodes: Episodes) -> Layout:
        return self.layout_of(self.form.sized_for(episodes.inputs))

    def encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Inputs:
        form = self.form.sized_for(episodes.inputs)
        form.check(episodes.inputs)
        self._check_length(form, "the episodes' ")
        return self._encode(episodes, device, dtype)

    def check_fits(self, task: Task) -> None:
        if type(task.output) is not type(self.output) or task.output.width != self.output.width:
            raise MechstatError(f"This model's output is {self.output} but {task} needs {task.output}.")
        form, length = task.form, self.form.length_field
        if not isinstance(form, type(self.form)) or form != self.form.with_length(getattr(form, length)):
            raise MechstatError(f"This model takes {self.form} but {task} gives {form}. Only {length} may differ.")
        self._check_length(form, f"{type(task).__name__} with ")

    def _check_length(self, form: FormT, whose: str) -> None:
        needed, field = self.layout_of(form).n_positions, self.form.length_field
        if self.architecture.positions == "learned" and needed > self.n_ctx:
            lengths = range(1, needed)
            longest = bisect_right(lengths, self.n_ctx, key=lambda n: self.layout_of(form.with_length(n)).n_positions)
            raise MechstatError(
                f"This model has {self.n_ctx} positions but {whose}{field}={getattr(form, field)} needs "
                f"{needed}. Use {field}<={longest}, or train with the longer context."
            )


class TokenEncoding(FormEncoding[Tokens]):
    def check_fits(self, task: Task) -> None:
        if isinstance(task.form, Tokens) and task.form.vocab < self.form.vocab:
            raise MechstatError(
                f"This model takes {self.form} but {task} gives {task.form}. To let some of its tokens stand for the "
                "task's symbols, use mechstat.wrap(model, task, tokens=[...])."
            )
        super().check_fits(task)

    def layout_of(self, form: Tokens) -> Layout:
        return standard_layout(form)

    def make_embed(self) -> TokenEmbed:
        return TokenEmbed(self.form.vocab, self.architecture.d_model)

    def feature_names(self) -> list[str]:
        return [f"token {token}" for token in range(self.form.vocab)]

    def label_directions(self, table: Table) -> Float[Tensor, "label d_model"]:
        return table

    def _encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Inputs:
        return episodes.inputs["tokens"].to(device, torch.long)


class FeatureEncoding(FormEncoding[FormT]):
    """Continuous inputs. Each position holds the features of a few parameters, and zeros for the others."""

    @abstractmethod
    def n_rows(self) -> dict[str, int]:
        """The embedding's parameters, and how many features each takes."""

    @abstractmethod
    def _place(self, inputs: Mapping[str, Tensor]) -> Placement: ...

    def make_embed(self) -> LinearEmbed:
        return LinearEmbed(self.n_rows(), self.architecture.d_model)

    def feature_names(self) -> list[str]:
        names = []
        for parameter, rows in self.n_rows().items():
            kind, _, name = parameter.partition("_")
            if kind == "b":
                names.append(f"{name} bias")
            else:
                names += [name] if rows == 1 else [f"{name}[{row}]" for row in range(rows)]
        return names

    def _by_parameter(self, table: Table) -> dict[str, Tensor]:
        n_rows = self.n_rows()
        return dict(zip(n_rows, table.split(list(n_rows.values())), strict=True))

    def _encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Inputs:
        shape = (len(episodes), self.layout(episodes).n_positions, sum(self.n_rows().values()))
        features, placement = torch.zeros(shape, device=device, dtype=dtype), self._place(episodes.inputs)
        start = 0
        for name, width in self.n_rows().items():
            positions, values = placement[name]
            features[:, positions, start : start + width] = values
            start += width
        return Prompt(features)


class SummedEncoding(FeatureEncoding[Labelled]):
    """x1 + y1, ..., xn + yn, then the query through a projection of its own."""

    @property
    def unseen_inputs(self) -> tuple[str, ...]:
        return ("context_y",) if self.architecture.label_binding == "none" else ()

    def layout_of(self, form: Labelled) -> Layout:
        return standard_layout(form)

    def n_rows(self) -> dict[str, int]:
        labels = {"W_y": self.form.n_classes - 1, "b_y": 1} if self.architecture.label_binding == "summed" else {}
        return {"W_x": self.form.dim, "b_x": 1, **labels, "W_query": self.form.dim, "b_query": 1}

    def label_directions(self, table: Table) -> Float[Tensor, "label d_model"]:
        if "W_y" not in self.n_rows():
            return super().label_directions(table)
        return label_contrasts(F.pad(self._by_parameter(table)["W_y"], (0, 0, 1, 0)))

    def _place(self, inputs: Mapping[str, Tensor]) -> Placement:
        return {
            "W_x": (_CONTEXT, inputs["context_x"]),
            "b_x": (_CONTEXT, 1),
            # Class 0 is the baseline, so a binary label enters as the number 0 or 1.
            "W_y": (_CONTEXT, F.one_hot(inputs["context_y"].long(), self.form.n_classes)[..., 1:]),
            "b_y": (_CONTEXT, 1),
            "W_query": (_QUERY, inputs["query_x"][:, None]),
            "b_query": (_QUERY, 1),
        }


class InterleavedEncoding(FeatureEncoding[Labelled]):
    """x1, y1, ..., xn, yn, then the query through the same projection as the other points."""

    def layout_of(self, form: Labelled) -> Layout:
        return standard_layout(form, interleaved=True)

    def n_rows(self) -> dict[str, int]:
        return {"W_x": self.form.dim, "b_x": 1, "W_label": self.form.n_classes}

    def label_directions(self, table: Table) -> Float[Tensor, "label d_model"]:
        return label_contrasts(self._by_parameter(table)["W_label"])

    def _place(self, inputs: Mapping[str, Tensor]) -> Placement:
        points = torch.cat([inputs["context_x"], inputs["query_x"][:, None]], 1)
        labels = F.one_hot(inputs["context_y"].long(), self.form.n_classes)
        return {"W_x": (_EVEN, points), "b_x": (_EVEN, 1), "W_label": (_ODD, labels)}


class PairsEncoding(FeatureEncoding[Pairs]):
    """x1, y1, ..., xn, yn. Each y is predicted at its x."""

    def layout_of(self, form: Pairs) -> Layout:
        return standard_layout(form, interleaved=True)

    def n_rows(self) -> dict[str, int]:
        return {"W_x": self.form.dim, "b_x": 1, "W_y": 1, "b_y": 1}

    def label_directions(self, table: Table) -> Float[Tensor, "label d_model"]:
        return self._by_parameter(table)["W_y"]

    def _place(self, inputs: Mapping[str, Tensor]) -> Placement:
        return {"W_x": (_EVEN, inputs["x"]), "b_x": (_EVEN, 1), "W_y": (_ODD, inputs["y"][..., None]), "b_y": (_ODD, 1)}


class JoinedEncoding(PairsEncoding):
    """[x1, y1], [x2, y2], ..., then xn alone. Only yn is predicted."""

    def layout_of(self, form: Pairs) -> Layout:
        return standard_layout(form)

    def _place(self, inputs: Mapping[str, Tensor]) -> Placement:
        responses = inputs["y"][:, _CONTEXT, None]
        return {"W_x": (_ALL, inputs["x"]), "b_x": (_ALL, 1), "W_y": (_CONTEXT, responses), "b_y": (_CONTEXT, 1)}


class VectorsEncoding(FeatureEncoding[Vectors]):
    def layout_of(self, form: Vectors) -> Layout:
        return standard_layout(form)

    def n_rows(self) -> dict[str, int]:
        return {"W_x": self.form.dim, "b_x": 1}

    def _place(self, inputs: Mapping[str, Tensor]) -> Placement:
        return {"W_x": (_ALL, inputs["x"]), "b_x": (_ALL, 1)}


def label_contrasts(labels: Float[Tensor, "n_classes d_model"]) -> Float[Tensor, "label d_model"]:
    """Class 1 against class 0 if there are two, or else each class against the mean of all."""
    return labels[1:] - labels[:1] if len(labels) == 2 else labels - labels.mean(0)


def make_encoding(form: Form, output: Output, architecture: Architecture) -> FormEncoding[Any]:
    binding = architecture.label_binding
    require(
        binding != "joined" or isinstance(form, Pairs),
        f'label_binding="joined" applies to points with real responses, and the task\'s inputs are {form}.',
    )
    require(
        isinstance(form, Labelled) or binding == "summed" or (isinstance(form, Pairs) and binding != "none"),
        f"label_binding={binding!r} applies to labelled examples, and the task's inputs are {form}.",
    )
    match form:
        case Labelled() if binding == "interleaved":
            return InterleavedEncoding(form, output, architecture)
        case Labelled():
            return SummedEncoding(form, output, architecture)
        case Tokens():
            return TokenEncoding(form, output, architecture)
        case Pairs() if binding == "joined":
            return JoinedEncoding(form, output, architecture)
        case Pairs():
            return PairsEncoding(form, output, architecture)
        case Vectors():
            return VectorsEncoding(form, output, architecture)
    raise MechstatError(f"There is no embedding for {form}.")
