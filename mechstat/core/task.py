"""The Task contract: a frozen set of parameters, a sampler, and whatever is known about the right answer."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, dataclass_transform, get_type_hints

import numpy as np
import pydantic
from jaxtyping import Float
from torch import Tensor

from mechstat.core.episodes import Episodes, as_numbers, concatenate, tensors
from mechstat.core.errors import MechstatError, Unavailable, require, unknown, whole_number
from mechstat.core.family import Family
from mechstat.core.forms import Form
from mechstat.core.memory import drawn_at_once, require_memory
from mechstat.core.outputs import Output, Prediction
from mechstat.core.queries import Queries, query_indices
from mechstat.core.randomness import rng_for

Predictor = Callable[[Episodes], Prediction]
Statistic = Callable[[Episodes], Tensor]
Counterfactual = Callable[[Episodes, np.random.Generator], Episodes]
Interchange = Callable[[Episodes, Episodes], Prediction]

# Episodes are drawn in blocks with a stream each, so that an analysis can walk through a sample of any
# size in constant memory and still see exactly what `task.sample` returns. Changing this changes every sample.
BLOCK_SIZE = 512


class Mixture(NamedTuple):
    """The Bayes predictor taken apart into hypotheses of rising complexity."""

    names: tuple[str, ...]
    #: The prior probability of each hypothesis.
    prior: Float[Tensor, " hypothesis"]
    #: Each hypothesis's own posterior predictive.
    predictions: Float[Tensor, "episode query hypothesis out"]
    #: The log marginal likelihood, under each hypothesis, of what the query has seen.
    log_evidence: Float[Tensor, "episode query hypothesis"]


def log_posterior(mixture: Mixture) -> Float[Tensor, "episode query hypothesis"]:
    return (mixture.prior.log() + mixture.log_evidence).log_softmax(-1)


def added_later(default: Any) -> Any:
    """A keyword parameter that a released task has gained. At its default it is neither printed nor stored, so the
    task stays the one that earlier runs and results name.
    """
    return dataclasses.field(default=default, kw_only=True, metadata={"added_later": True})


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """A distribution over episodes. Annotated class attributes are its parameters, as in a dataclass.

    A subclass declares `output` and `form` (as attributes or properties) and writes `draw`. Each of the
    other methods that it writes unlocks more analyses.
    """

    if TYPE_CHECKING:

        @property
        def output(self) -> Output: ...

        @property
        def form(self) -> Form: ...

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, repr=False)(cls)
        # The inherited guards do the same, and without its own a subclass may carry @dataclass as well.
        del cls.__setattr__, cls.__delattr__

    def __new__(cls, *args: Any, **parameters: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in parameters:
            if name not in names:
                raise unknown(f"{cls.__name__} parameter", name, names)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        """Check each parameter against its annotation, and convert it (a list to a tuple, 1e4 to an int)."""
        problems = []
        for name, adapter in _adapters(type(self)).items():  # type: ignore[arg-type]
            value = getattr(self, name)
            plain = value.tolist() if isinstance(value, np.ndarray | np.generic | Tensor) else value
            try:
                object.__setattr__(self, name, adapter.validate_python(plain))
            except pydantic.ValidationError as error:
                first = error.errors()[0]
                wants_a_list = first["type"] == "tuple_type" and not first["loc"]
                reason = f"it needs a list, as in [{value}]" if wants_a_list else first["msg"].lower()
                problems.append(f"{name}={value!r}: {reason}")
            if isinstance(plain, bool) and not isinstance(getattr(self, name), bool):
                problems.append(f"{name}={value!r}: it needs a number")
        require(not problems, f"{type(self).__name__} can't take {'; '.join(problems)}.")

    def __repr__(self) -> str:
        hidden = [field.name for field in dataclasses.fields(self) if not field.repr]
        shown = (f"{name}={value!r}" for name, value in stated_parameters(self).items() if name not in hidden)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def draw(self, n: int, rng: np.random.Generator) -> Episodes:
        """Draw `n` episodes from `rng` alone. Further keyword arguments are latents that `sample` can pin."""
        raise MechstatError(f"{type(self).__name__} needs a method draw(self, n, rng) that returns Episodes.")

    def counted_queries(self) -> Queries:
        """The queries that training scores, and that analyses look at by default, as in `-1`. None means all."""
        return None

    def oracle(self, episodes: Episodes) -> Prediction:
        """The best prediction given the episode's latents."""
        raise Unavailable(f"{type(self).__name__} has no oracle. Give it a method oracle(self, episodes).")

    def bayes(self, episodes: Episodes) -> Prediction:
        """The exact posterior predictive given only what the model sees."""
        raise Unavailable(f"{type(self).__name__} has no Bayes predictor. Give it a method bayes(self, episodes).")

    def mixture(self, episodes: Episodes) -> Mixture:
        """The hypotheses that `bayes` averages over, where they differ in complexity."""
        raise Unavailable(
            f"{type(self).__name__} doesn't mix hypotheses of different complexity. "
            "If it does, give it a method mixture(self, episodes)."
        )

    def estimators(self) -> Mapping[str, Predictor]:
        """Rival algorithms to compare the model with."""
        return {}

    def statistics(self) -> Mapping[str, Statistic]:
        """Quantities to probe for, each `[episode, query, feature]` or `[episode, feature]`."""
        return {}

    def counterfactuals(self) -> Mapping[str, Counterfactual]:
        """Ways to change one thing about each episode, for patching."""
        return {}

    def interchanges(self) -> Mapping[str, Interchange]:
        """Per variable of the exact algorithm, its answer on `base` with that variable from `source`."""
        return {}

    def families(self) -> Sequence[Family]:
        """More algorithms for `identify` to fit, beside those of the task's form."""
        return []

    def not_refitted(self) -> Sequence[str]:
        """Parameters that `identify` leaves alone when it refits Bayes, such as one that a pool is drawn with."""
        return []

    def relations(self) -> Mapping[str, tuple[str, Statistic]]:
        """More for `explain` to build formulas from: a description, and `[episode, dest, source]` over examples."""
        return {}

    def sample(self, n: int, seed: int = 0, **fixed: Any) -> Episodes:
        """Draw `n` episodes. Keywords pin latents, as in `sample(64, order=1)`."""
        blocks = sample_blocks(self, n, seed, **fixed)
        first = next(blocks)
        # The blocks, and then their concatenation.
        needed = 2 * int(n) * sum(tensor.nbytes for tensor in tensors(first)) // len(first)
        require_memory(needed, f"Holding {int(n):,} episodes", "Give n= to an analysis, which draws a few at a time.")
        return concatenate([first, *blocks])

    def replace(self, **parameters: Any) -> Self:
        """The same task with some parameters changed."""
        return dataclasses.replace(self, **parameters)


def _frozen(task: Task, name: str, *value: object) -> None:
    raise dataclasses.FrozenInstanceError(f"A task is frozen. Use task.replace({name}=...).")


# A dataclass's own guards let a subclass gain attributes, and so swallow a misspelt parameter.
Task.__setattr__ = Task.__delattr__ = _frozen  # type: ignore[assignment, method-assign]


@cache
def _adapters(cls: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    """A validator for each parameter whose annotation pydantic understands."""
    try:
        hints = get_type_hints(cls, include_extras=True)
    except NameError:
        return {}
    adapters = {}
    for field in dataclasses.fields(cls):
        try:
            config = pydantic.ConfigDict(allow_inf_nan=False)
            adapters[field.name] = pydantic.TypeAdapter(hints[field.name], config=config)
        except pydantic.PydanticUserError:
            continue
    return adapters


def later_defaults(task: Task) -> dict[str, Any]:
    return {field.name: field.default for field in dataclasses.fields(task) if "added_later" in field.metadata}


def stated_parameters(task: Task) -> dict[str, Any]:
    """All but those that were added later and are at their defaults. The others of that kind come last."""
    later = later_defaults(task)
    original = [field.name for field in dataclasses.fields(task) if field.name not in later]
    changed = [name for name, default in later.items() if getattr(task, name) != default]
    return {name: getattr(task, name) for name in (*original, *changed)}


def check_declared(task: object) -> None:
    """Refuse anything but a Task instance that declares its output kind and input form."""
    if isinstance(task, type) and issubclass(task, Task):
        raise MechstatError(f"Pass a task, not its class: {task.__name__}().")
    require(task is not None, "A task is needed, such as mechstat.tasks.MeanShift(). This model names none.")
    require(isinstance(task, Task), f"Expected a task such as mechstat.tasks.MeanShift(), not {task!r}.")
    name = type(task).__name__
    require(
        isinstance(getattr(task, "output", None), Output),
        f"{name} must declare `output`: mechstat.Binary(), Categorical(n_classes) or Real().",
    )
    require(
        isinstance(getattr(task, "form", None), Form),
        f"{name} must declare `form`: mechstat.Labelled(...), Tokens(...), Vectors(...) or Pairs(...).",
    )


def counted(task: Task) -> list[int]:
    """The indices of the task's counted queries."""
    return query_indices(task.counted_queries(), task.form.n_queries, f"{type(task).__name__}.counted_queries()")


def check_episodes(task: Task, episodes: Episodes) -> None:
    require(isinstance(episodes, Episodes), f"Expected mechstat.Episodes, not {type(episodes).__name__}.")
    require(len(episodes), "There are zero episodes. At least one is needed.")
    task.form.check(episodes.inputs)
    if episodes.targets.shape[1] != task.form.n_queries:
        raise MechstatError(
            f"targets has {episodes.targets.shape[1]} queries but {task.form} has {task.form.n_queries}."
        )
    task.output.check(episodes.targets)


def sample_blocks(task: Task, n: int, seed: int, purpose: str = "sample", /, **fixed: Any) -> Iterator[Episodes]:
    """The episodes of `task.sample(n, seed)`, a block at a time. Another purpose gives other episodes."""
    check_declared(task)
    n = whole_number("The number of episodes", n, 1)
    pinnable = list(inspect.signature(task.draw).parameters.values())[2:]
    for name in fixed:
        if not any(p.name == name or p.kind is p.VAR_KEYWORD for p in pinnable):
            raise unknown(f"latent to pin in {type(task).__name__}", name, [p.name for p in pinnable])
    block_size = drawn_at_once(min(n, BLOCK_SIZE), episode_size(task, **fixed)) if n > 2 else n
    for index, start in enumerate(range(0, n, block_size)):
        yield draw_checked(task, min(block_size, n - start), rng_for(seed, purpose, index), **fixed)


def episode_size(task: Task, /, **fixed: Any) -> int:
    """How many numbers one episode holds, with its latents. Two are drawn to find out."""
    return sum(tensor.numel() for tensor in tensors(draw_checked(task, 2, rng_for(0, "size"), **fixed))) // 2


def draw_checked(task: Task, n: int, rng: np.random.Generator, **fixed: Any) -> Episodes:
    episodes = task.draw(n, rng, **fixed)
    check_episodes(task, episodes)
    require(len(episodes) == n, f"{type(task).__name__}.draw gave {len(episodes)} episodes for n={n}.")
    return episodes


def has(task: Task, method: str) -> bool:
    """Whether the task writes one of the optional methods, such as "bayes"."""
    return getattr(type(task), method) is not getattr(Task, method)


def predictors(task: Task) -> dict[str, Predictor]:
    """Whichever of the oracle, the Bayes predictor and the estimators the task has, with shapes checked."""
    found = {name: getattr(task, name) for name in ("oracle", "bayes") if has(task, name)}
    for name, estimator in task.estimators().items():
        require(
            name not in ("model", "oracle", "bayes", "targets"),
            f"The estimator name {name!r} is reserved. Rename it in {type(task).__name__}.estimators().",
        )
        found[name] = estimator
    return {name: shape_checked(task, name, function) for name, function in found.items()}


def shape_checked(task: Task, name: str, function: Callable[..., Any]) -> Callable[..., Prediction]:
    def predict(episodes: Episodes, *more: Episodes) -> Prediction:
        returned = function(*(each.copy() for each in (episodes, *more)))
        prediction = as_numbers(f"On {type(task).__name__}, {name}", returned)
        expected = (*episodes.targets.shape, task.output.width)
        if prediction.shape != expected:
            # Left alone, a wrong shape would broadcast into a wrong number.
            raise MechstatError(
                f"On {type(task).__name__}, {name} returned shape {list(prediction.shape)}. "
                f"A prediction is [episode, query, out], here {list(expected)}."
            )
        return prediction

    return predict
