"""What a team carries: the variables whose means, under its real pattern, best predict its real result.

A chain of gathers changes the output only when it is whole, so no gradient could find it link by link. This does.
"""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.draft import size_of
from mechstat.analysis.decompile.search.expressions import Expr, depth_of
from mechstat.analysis.decompile.search.trial import Trial

_MOST_CARRIED, _LEAST_SHARE = 3, 0.02
# A variable must explain this share more for each unit of size that it has beyond another.
_PRICE_OF_SIZE = 0.02


def carried_by(score: Expr, pool: Mapping[int, Sequence[Expr]], trials: Sequence[Trial]) -> list[Expr]:
    """Greedy least squares, on the differences within pairs of episodes, since a swap changes nothing else."""
    rest = _differences([trial.drill.glimpses[score].result for trial in trials])
    means = {width: _differences([_means(score, exprs, trial) for trial in trials]) for width, exprs in pool.items()}
    means = {width: each.unflatten(1, (-1, width)).transpose(0, 1) for width, each in means.items()}
    ridges = {width: 1e-4 * each.square().sum((1, 2)) / width + 1e-9 for width, each in means.items()}
    least, chosen = _LEAST_SHARE * float(rest.square().sum()), list[Expr]()
    while len(chosen) < _MOST_CARRIED:
        gains = {
            (width, index): gain / (1 + _PRICE_OF_SIZE * _size(pool[width][index]))
            for width in pool
            for index, gain in enumerate(_gains(means[width], ridges[width], rest).tolist())
        }
        width, index = max(gains, key=gains.__getitem__)
        if not gains[width, index] > least:
            break
        chosen.append(pool[width][index])
        directions, sizes, _ = torch.linalg.svd(means[width][index], full_matrices=False)
        basis = directions[:, sizes > 1e-3 * sizes[0]]
        rest = rest - basis @ (basis.T @ rest)
        means = {width: each - basis @ (basis.T @ each) for width, each in means.items()}
    return chosen


def _means(score: Expr, exprs: Sequence[Expr], trial: Trial) -> Float[Tensor, "episode row coordinate"]:
    stage = depth_of(score)
    values = torch.cat([trial.whole(trial.value(expr, stage), stage)[0] for expr in exprs], 1)
    return trial.drill.glimpses[score].pattern @ values.mT


def _differences(parts: Sequence[Float[Tensor, "episode row width"]]) -> Float[Tensor, "row width"]:
    return torch.cat([(part[0::2] - part[1::2]).flatten(0, 1) for part in parts]).nan_to_num(0, 0, 0)


def _gains(
    means: Float[Tensor, "variable row width"], ridge: Float[Tensor, " variable"], rest: Float[Tensor, "row direction"]
) -> Float[Tensor, " variable"]:
    """The sum of squares that each variable explains, less what as many columns of noise would."""
    n_rows, width = means.shape[1:]
    cross = (means.mT @ rest).double()
    squares = (means.mT @ means).double() + ridge[:, None, None] * torch.eye(width)
    explained = (cross * torch.linalg.solve(squares, cross)).sum((1, 2))
    return (explained - rest.square().sum() * width / n_rows).nan_to_num(0, 0, 0)


def _size(expr: Expr) -> float:
    return size_of(expr) + sum(map(_size, expr.arguments))
