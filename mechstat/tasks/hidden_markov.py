"""A fixed hidden Markov model: does a model keep the posterior over its hidden states?"""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.forms import Tokens
from mechstat.core.limits import limit_episode_size
from mechstat.core.outputs import Categorical, Prediction
from mechstat.core.task import Counterfactual, Predictor, Statistic, Task
from mechstat.oracles.hidden_markov import (
    Beliefs,
    Transitions,
    beliefs,
    n_stationary,
    next_symbol_log_probabilities,
    stationary,
)

Path = Int[Tensor, "episode position"]


class HiddenMarkov(Task):
    """Predict the next symbol of one hidden Markov model, started from its stationary state.

    `transitions[symbol][state][next state]` is the probability of emitting that symbol and moving to that
    next state. The latent `states[t]` is the state after token t.
    """

    transitions: tuple[tuple[tuple[NonNegativeFloat, ...], ...], ...]
    length: PositiveInt = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = {len(part) for matrix in self.transitions for part in (matrix, *matrix)}
        require(
            len(self.transitions) >= 2 and len(sizes) == 1 and 0 not in sizes,
            "transitions must be [symbol, state, next state]: a square matrix for each of 2 or more symbols.",
        )
        totals = torch.tensor(self.transitions, dtype=torch.float64).sum((0, 2))
        require(
            ((totals - 1).abs() < 1e-6).all(),
            f"Each state's transitions must sum to 1 over symbols and next states, not {totals.tolist()}.",
        )
        size = self.length * (self.output.n_classes + len(totals)) + len(totals) ** 2
        limit_episode_size(f"{type(self).__name__}(length={self.length})", size, "Lower length.")
        require(
            n_stationary(self._table()) == 1,
            "These transitions have more than one stationary distribution, so there is no one state to start "
            "from. Connect the groups of states that never reach each other.",
        )

    @property
    def output(self) -> Categorical:
        return Categorical(len(self.transitions))

    @property
    def form(self) -> Tokens:
        return Tokens(len(self.transitions), self.length)

    def draw(self, n: int, rng: np.random.Generator) -> Episodes:
        table = self._table()
        start = _pick(stationary(table).expand(n, -1), rng)
        symbols, states = _walk(table, start, self.length + 1, rng)
        return _assemble(symbols, states[:, :-1])

    def oracle(self, episodes: Episodes) -> Prediction:
        return self._predict(self._state(episodes))

    def bayes(self, episodes: Episodes) -> Prediction:
        return self._predict(self._belief(episodes))

    def estimators(self) -> dict[str, Predictor]:
        windows = {f"window_{size}": partial(self._windowed, size) for size in (0, 1, 2)}
        return {**windows, "likeliest_state": self._likeliest_state}

    def statistics(self) -> dict[str, Statistic]:
        return {"belief": self._belief, "state": self._state}

    def counterfactuals(self) -> dict[str, Counterfactual]:
        return {"resample_history": self._resample_history}

    def _table(self, device: torch.device | str = "cpu") -> Transitions:
        table = torch.tensor(self.transitions, dtype=torch.float64, device=device)
        return table / table.sum((0, 2), keepdim=True)

    def _belief(self, episodes: Episodes, window: int | None = None) -> Beliefs:
        tokens = episodes.inputs["tokens"].long()
        return beliefs(tokens, self._table(tokens.device), window)

    def _state(self, episodes: Episodes) -> Beliefs:
        return F.one_hot(episodes.latents["states"].long(), len(self.transitions[0])).double()

    def _predict(self, belief: Beliefs) -> Prediction:
        return next_symbol_log_probabilities(belief, self._table(belief.device))

    def _windowed(self, size: int, episodes: Episodes) -> Prediction:
        return self._predict(self._belief(episodes, size))

    def _likeliest_state(self, episodes: Episodes) -> Prediction:
        """As if the likeliest state were certain. Tied states share the weight."""
        belief = self._belief(episodes)
        best = belief.isclose(belief.amax(-1, keepdim=True), rtol=1e-12, atol=0).double()
        return self._predict(best / best.sum(-1, keepdim=True))

    def _resample_history(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """Another run of the process that ends in the same token."""
        table, last = self._table(), episodes.inputs["tokens"][:, -1:].long()
        flow = stationary(table)[:, None] * table
        before = _pick(flow.sum(-1)[last[:, 0]], rng)
        after = _pick(table[last[:, 0], before], rng)
        # The stationary flow, transposed, is the process run backwards.
        history, earlier = _walk(flow.mT, before, self.length - 1, rng)
        states = torch.cat([after[:, None], before[:, None], earlier], 1)[:, : self.length].flip(1)
        return _assemble(torch.cat([history.flip(1), last, _walk(table, after, 1, rng)[0]], 1), states)


def mess3(length: int = 10) -> HiddenMarkov:
    """The Mess3 process: three states that tend to persist, each favouring its own symbol."""
    same = np.eye(3, dtype=bool)
    move, emit = np.where(same, 0.9, 0.05), np.where(same, 0.85, 0.075)
    # Every product is a short decimal, and rounding keeps it so in a saved task.
    return HiddenMarkov((move * emit[:, None]).round(12).tolist(), length)


def _assemble(symbols: Path, states: Path) -> Episodes:
    return Episodes({"tokens": symbols[:, :-1].clone()}, symbols[:, 1:], {"states": states})


def _pick(weights: Float[Tensor, "episode choice"], rng: np.random.Generator) -> Int[Tensor, " episode"]:
    cumulative = weights.cumsum(-1)
    return (cumulative <= cumulative[:, -1:] * torch.from_numpy(rng.random((len(weights), 1)))).sum(-1)


def _walk(
    weights: Transitions, state: Int[Tensor, " episode"], steps: int, rng: np.random.Generator
) -> tuple[Path, Path]:
    """The symbol emitted at each step and the state after it."""
    n_states = weights.shape[1]
    by_state = weights.transpose(0, 1).flatten(1)
    moves = state.new_empty(len(state), steps)
    for t in range(steps):
        moves[:, t] = _pick(by_state[state], rng)
        state = moves[:, t] % n_states
    return moves // n_states, moves % n_states
