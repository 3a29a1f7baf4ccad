"""Two readings of the programs in `docs/`, each tested on the real model by changes that no search has seen."""

from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd
import torch
import torch.nn.functional as F
from common import fill, keep, markdown, rows, tabulate
from torch import Tensor

import mechstat

torch.set_grad_enabled(False)

#: Changes to a histogram, less its even part.
RESHAPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "None": lambda uneven: uneven,
    "Twice as peaked": lambda uneven: 2 * uneven,
    "Half as peaked": lambda uneven: uneven / 2,
    "As peaked, on other tokens": lambda uneven: uneven.roll(1, -1),
}
N_SCORED = 4
#: The example that is changed, a later one that is watched, and the query. They count from 0.
EARLIER, LATER, QUERY = 2, 7, 9
RIDGE = 1.0


def peaked_bigrams() -> Iterator[pd.DataFrame]:
    """L1H0's histogram is reshaped only before the positions that are scored, so their own predictions stay."""
    model = mechstat.load("markov-1-3")

    def tokens_of(episodes: mechstat.Episodes) -> Tensor:
        return F.one_hot(episodes.inputs["tokens"], 3).float()

    fitting = model.task.sample(64, seed=1)
    values = model.run_with_cache(fitting)[1]["v", 1][:, 1:, 0].flatten(0, 1)
    of_token = torch.linalg.lstsq(tokens_of(fitting)[:, 1:].flatten(0, 1), values).solution

    def predict(change: str, holding: bool, episodes: mechstat.Episodes) -> Tensor:
        names = ["blocks.1.attn.hook_pattern", "blocks.2.attn.hook_z"]
        cache = model.run_with_cache(episodes, names_filter=names)[1]
        uneven = (cache["pattern", 1][:, 0] @ tokens_of(episodes) - 1 / 3)[:, :-N_SCORED]

        def reshape(z: Tensor, hook: object) -> None:
            z[:, :-N_SCORED, 0] += (RESHAPINGS[change](uneven) - uneven) @ of_token

        def hold(z: Tensor, hook: object) -> None:
            z[:, :, 2] = cache["z", 2][:, :, 2]

        with model.hooks([("blocks.1.attn.hook_z", reshape), *[("blocks.2.attn.hook_z", hold)] * holding]):
            return model.predict(episodes)

    cases = [*((change, False) for change in RESHAPINGS), ("Twice as peaked", True), ("Half as peaked", True)]
    for change, holding in cases:
        changed, last = partial(predict, change, holding), slice(-N_SCORED, None)
        weighed = mechstat.occam(changed, model.task, n=512, queries=last, by="order")
        name = change + ", with L2H2's output held as it was" * holding
        yield rows(weighed, "weight", Change=name).query("hypothesis == 'order_1'")


def coefficients(x: Tensor, index: int) -> Tensor:
    """Of each earlier point, in the ridge regression of one point on them. They also weigh their responses."""
    earlier = x[:, :index]
    return torch.linalg.solve(earlier @ earlier.mT + RIDGE * torch.eye(index), earlier @ x[:, index, :, None])[..., 0]


def residual(x: Tensor, index: int) -> Tensor:
    return x[:, index] - (coefficients(x, index)[..., None] * x[:, :index]).sum(1)


def overlaps(x: Tensor, index: int) -> Tensor:
    """What one step of gradient descent has in the place of `coefficients`, up to its rate."""
    return (x[:, :index] * x[:, index, None]).sum(-1)


def held_out_r_squared(predicted: Tensor, seen: Tensor) -> float:
    """Of a linear map with no offset, fitted on half the episodes."""
    (x_fit, x_held), (y_fit, y_held) = (each.reshape(len(seen), -1).double().chunk(2) for each in (predicted, seen))
    missed = y_held - x_held @ torch.linalg.lstsq(x_fit, y_fit).solution
    return float(1 - missed.square().sum() / y_held.square().sum())


def orthogonalising() -> Iterator[dict[str, str]]:
    """One early example is changed, and the last layer's key and value for a later one are watched."""
    model = mechstat.load("regression-10")
    base, other = model.task.sample(4096), model.task.sample(4096, seed=1)
    moved, raised, place = base.copy(), base.copy(), 2 * LATER + 1
    moved.inputs["x"][:, EARLIER] = other.inputs["x"][:, EARLIER]
    raised.inputs["y"][:, EARLIER] += 1
    x, moved_x = base.inputs["x"].float(), moved.inputs["x"].float()

    def read(episodes: mechstat.Episodes, kind: str) -> Tensor:
        return model.run_with_cache(episodes, names_filter=f"blocks.3.attn.hook_{kind}")[1][kind, 3][:, place]

    def stepped(points: Tensor) -> Tensor:
        return (overlaps(points, LATER)[..., None] * points[:, :LATER]).sum(1)

    def raise_value(values: Tensor, hook: object) -> None:
        values[:, place] = raised_value

    raised_value = read(raised, "v")
    with model.hooks([("blocks.3.attn.hook_v", raise_value)]):
        output = model.predict(base)[:, QUERY]
    weight, overlap = coefficients(x, LATER)[:, EARLIER], overlaps(x, LATER)[:, EARLIER]
    left = residual(x, LATER)
    gain = (x[:, QUERY] * left).sum(-1) / ((x[:, LATER] * left).sum(-1) + RIDGE)
    tests = {
        "The later key, when the early point is replaced": (
            read(moved, "k") - read(base, "k"),
            residual(moved_x, LATER) - left,
            stepped(moved_x) - stepped(x),
        ),
        "The later value, when the early response is raised by 1": (raised_value - read(base, "v"), weight, overlap),
        "The output, when only that value is patched in": (
            output - model.predict(base)[:, QUERY],
            gain * weight,
            overlaps(x, QUERY)[:, LATER] * overlap,
        ),
    }
    for name, (seen, exact, one_step) in tests.items():
        rivals = {"Gram-Schmidt": exact, "One gradient step": one_step, "Another episode's": exact.roll(1, 0)}
        yield {"Change in": name, **{rival: f"{held_out_r_squared(each, seen):z.2f}" for rival, each in rivals.items()}}


if __name__ == "__main__":
    weights = pd.concat(peaked_bigrams())
    keep("program_peaked_bigrams", weights)
    chains = weights["order"].map("On order-{:.0f} chains".format)
    tabulate("peaked bigrams", weights.assign(chains=chains), ["Change"], "chains")
    fill("orthogonalising", markdown(pd.DataFrame(orthogonalising())))
