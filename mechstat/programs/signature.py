"""The inputs that a program takes: their form, how they lie along the positions, and which positions see which."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mechstat.core.errors import choose, require, unknown, whole_number
from mechstat.core.forms import FORMS, Form, Labelled, Pairs, Tokens
from mechstat.programs.functions import MAX_WIDTH, Value

_FORMS = {form.__name__: form for form in FORMS.values()}
_DIRECTIONS = ("causal", "bidirectional")
#: For the forms that have a choice. The first is the default.
_LAYOUTS: dict[type[Form], tuple[str, str]] = {Labelled: ("summed", "interleaved"), Pairs: ("interleaved", "joined")}


@dataclass(frozen=True)
class Signature:
    #: Its length means nothing, since a program runs at any.
    form: Form
    #: Whether an example takes two positions: its point, then its label or response.
    interleaved: bool = False
    causal: bool = True
    #: How many positions that hold no token come first.
    prefix: int = 0

    @classmethod
    def of(cls, form: Form, interleaved: bool | None = None, causal: bool = True, prefix: int = 0) -> Self:
        """By default, only pairs are interleaved."""
        return cls(form.with_length(1), isinstance(form, Pairs) if interleaved is None else interleaved, causal, prefix)

    @classmethod
    def parse(cls, form_name: str, keywords: Mapping[str, Any]) -> Self:
        kind = _FORMS[choose("form", form_name, _FORMS)]
        sizes = [field.name for field in fields(kind) if field.name != kind.length_field]
        options = ["attention", *{Labelled: ["layout"], Pairs: ["layout"], Tokens: ["prefix"]}.get(kind, [])]
        for name in keywords:
            require(name != kind.length_field, f"A program runs at any length, so leave out {name}.")
            if name not in (*sizes, *options):
                raise unknown(f"argument of {kind.__name__}", name, [*sizes, *options])
        require(sizes[0] in keywords, f"Give the size, as in {kind.__name__}({sizes[0]}=3).")
        given = {name: whole_number(name, keywords[name], 1) for name in sizes if name in keywords}
        prefix = whole_number("prefix", keywords.get("prefix", 0))
        require(max(prefix, *given.values()) <= MAX_WIDTH, f"No size may be past {MAX_WIDTH:,}.")
        layout = choose("layout", keywords["layout"], _LAYOUTS[kind]) if "layout" in keywords else None
        return cls.of(
            kind(**given, **{kind.length_field: 1}),
            interleaved=None if layout is None else layout == "interleaved",
            causal=choose("attention", keywords.get("attention", "causal"), _DIRECTIONS) == "causal",
            prefix=prefix,
        )

    def __str__(self) -> str:
        keywords = [f"{name}={size}" for name, size in asdict(self.form).items() if name != self.form.length_field]
        if self.interleaved != isinstance(self.form, Pairs):
            keywords.append(f'layout="{_LAYOUTS[type(self.form)][1]}"')
        if self.prefix:
            keywords.append(f"prefix={self.prefix}")
        if not self.causal:
            keywords.append('attention="bidirectional"')
        return f"{type(self.form).__name__}({', '.join(keywords)})"

    @property
    def is_joined(self) -> bool:
        """Whether a point shares its position with its response, so that only the last can be a query."""
        return isinstance(self.form, Pairs) and not self.interleaved

    @property
    def queries(self) -> slice:
        """The positions at which the output is read."""
        if isinstance(self.form, Labelled):
            return slice(-1, None)
        return slice(0, None, 2) if self.interleaved else slice(self.prefix, None)

    @property
    def answered(self) -> slice:
        """Among the queries, those whose output is a prediction."""
        return slice(-1, None) if self.is_joined else slice(None)

    def n_positions(self, length: int) -> int:
        return self.prefix + length * (2 if self.interleaved else 1) + isinstance(self.form, Labelled)

    def widths(self) -> dict[str, int]:
        """Of each input that a program may name."""
        nothing = {name: torch.zeros(0, *shape) for name, shape in self.form.shapes().items()}
        return {name: value.shape[-1] for name, value in self.placed(nothing, torch.float32).items()}

    def placed(self, inputs: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Value]:
        """What each position holds of some episodes' inputs. It has zeros for whatever it doesn't hold."""
        form = self.form
        given = {name: inputs[name].detach().cpu() for name in form.shapes()}
        position = torch.arange(self.n_positions(given[form.length_input].shape[1]))[None, :, None]
        held = {"position": position}
        if isinstance(form, Tokens):
            held["token"] = F.pad(F.one_hot(given["tokens"].long(), form.vocab), (0, 0, self.prefix, 0))
        elif isinstance(form, Labelled):
            held |= self._examples_and_query(given, form.n_classes)
            held["is_query"] = position == position.max()
        elif self.is_joined:
            held["is_query"] = position == position.max()
            held |= {"x": given["x"], "y": given["y"][..., None] * ~held["is_query"]}
        elif isinstance(form, Pairs):
            held |= {"x": _at_every_second(given["x"], 0), "y": _at_every_second(given["y"][..., None], 1)}
        else:
            held["x"] = given["x"]
        if self.interleaved:
            held["is_y"] = position % 2
        return {name: value.to(dtype) for name, value in held.items()}

    def _examples_and_query(self, given: Mapping[str, Tensor], n_classes: int) -> dict[str, Value]:
        x = torch.cat([given["context_x"], given["query_x"][:, None]], 1)
        label = F.pad(F.one_hot(given["context_y"].long(), n_classes), (0, 0, 0, 1))
        if self.interleaved:
            x, label = _at_every_second(x, 0)[:, :-1], _at_every_second(label, 1)[:, :-1]
        signed = {"y": label[..., 1:] - label[..., :1]} if n_classes == 2 else {}
        return {"x": x, "label": label, **signed}


def _at_every_second(values: Value, start: int) -> Value:
    spread = values.new_zeros(len(values), 2 * values.shape[1], values.shape[2])
    spread[:, start::2] = values
    return spread
