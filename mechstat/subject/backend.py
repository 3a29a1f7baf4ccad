"""The two things that a kind of model must supply to be analysed: an encoding and a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable
from mechstat.core.forms import Form
from mechstat.core.outputs import Output, Prediction
from mechstat.core.task import Task
from mechstat.subject.edits import Edits
from mechstat.subject.layout import Layout, Rows
from mechstat.subject.parts import Parts
from mechstat.subject.reruns import Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import Site
from mechstat.subject.weights import Weights


class Encoding(ABC):
    """How episodes become a model's inputs, and where their parts then sit."""

    #: Of the task that the model was made for. Others may differ from it in length.
    form: Form
    output: Output
    #: Whether the user's own code makes the inputs, and so may show a query its answer.
    may_leak = False

    @property
    def unseen_inputs(self) -> tuple[str, ...]:
        """Those of the form's inputs that never reach the model."""
        return ()

    @abstractmethod
    def check_fits(self, task: Task) -> None:
        """Refuse a task of another kind, dimension or length."""

    @abstractmethod
    def layout(self, episodes: Episodes) -> Layout: ...

    @abstractmethod
    def encode(self, episodes: Episodes, device: torch.device, dtype: torch.dtype) -> Any:
        """The model's inputs, whose `shape` is `(episodes, positions)`."""

    def as_seen(self, episodes: Episodes) -> Episodes:
        """The episodes with no more detail than the model is shown, so that Bayes and its rivals get no more."""
        return episodes

    def filled(self, episodes: Episodes) -> Bool[Tensor, "#episode position"]:
        """False at the blank positions of a ragged layout, which only repeat the position before."""
        return torch.ones(1, self.layout(episodes).n_positions, dtype=torch.bool)


class Backend(ABC):
    """Runs a model on encoded inputs. Several threads may use one at once."""

    #: How the model is run, for a result to record: "native", "twin", "hooks" or "function".
    route = "native"

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def parameter(self) -> Tensor:
        """Any one of the model's weights, to tell its device and precision."""

    @abstractmethod
    def run(self, inputs: Any, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        """The output at some positions, in one differentiable pass. Edits act after the user's own hooks.

        Args:
            trim: Whether the edits can do without positions that don't reach `rows`, and may find zeros there.
        """

    @abstractmethod
    def read_out(self, resid: Float[Tensor, "episode position d_model"]) -> Prediction:
        """What the model would predict if this were its final stream. A final norm takes its own scale."""

    @abstractmethod
    def has_hooks(self) -> bool:
        """Whether hooks of the user's are attached."""

    def refresh(self) -> None:  # noqa: B027
        """Take in any change that the user has made to the model. It is called before each analysis."""

    def may_overwrite_activations(self) -> bool:
        return True

    def replaced_modules(self) -> list[str]:
        """The parts that the user is known to have replaced or overridden."""
        return []

    @property
    def weights(self) -> Weights:
        raise Unavailable("This analysis reads a model's weights, and mechstat can't find this model's.")

    def parts(self) -> Parts | None:
        """None unless the heads and MLPs can be run apart, with no code of the user's left out."""
        return None

    def reruns(self, inputs: Any, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        return Reruns(partial(self.run, inputs, rows, trim=trim), sites)
