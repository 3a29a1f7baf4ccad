"""The language's functions in NumPy. An exported program holds a copy of those that it calls, and mechstat runs none.

Every value is `[episode, position, width]`, or broadcasts to that.
"""

import numpy as np


def one_hot(symbols: np.ndarray, n_symbols: int) -> np.ndarray:
    if not np.isin(symbols, np.arange(n_symbols)).all():
        raise ValueError(f"Tokens and labels must be whole numbers from 0 to {n_symbols - 1}.")
    return (np.asarray(symbols)[..., None] == np.arange(n_symbols)).astype(float)


def points(values: np.ndarray, dim: int) -> np.ndarray:
    if np.ndim(values) != 3 or np.shape(values)[-1] != dim:
        raise ValueError(f"Points must be [episode, position, {dim}], not {list(np.shape(values))}.")
    return np.asarray(values, dtype=float)


def padded(values: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(values, [(0, 0), (before, after), (0, 0)])


def at_every_second(values: np.ndarray, start: int) -> np.ndarray:
    spread = np.zeros((len(values), 2 * values.shape[1], values.shape[2]))
    spread[:, start::2] = values
    return spread


def join(*parts: np.ndarray) -> np.ndarray:
    arrays = [np.atleast_3d(part) for part in parts]
    shape = np.broadcast_shapes(*{array.shape[:2] for array in arrays})
    return np.concatenate([np.broadcast_to(array, (*shape, array.shape[2])) for array in arrays], -1).astype(float)


def relu(a: np.ndarray) -> np.ndarray:
    return np.maximum(a, 0)


def sigmoid(a: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -a))


def step(a: np.ndarray) -> np.ndarray:
    return np.heaviside(a, 0)


def total(v: np.ndarray) -> np.ndarray:
    return join(v).sum(-1, keepdims=True)


def dot(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    return total(u * v)


def norm(*parts: np.ndarray) -> np.ndarray:
    return np.linalg.norm(join(*parts), axis=-1, keepdims=True)


def softmax(v: np.ndarray) -> np.ndarray:
    weights = np.exp(v - join(v).max(-1, keepdims=True))
    return weights / total(weights)


def outer(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    products = join(u)[..., None] * join(v)[..., None, :]
    return products.reshape(*products.shape[:2], -1)


def part(v: np.ndarray, start: int, stop: int) -> np.ndarray:
    return join(v)[..., start:stop]


def table(v: np.ndarray, *rows: np.ndarray) -> np.ndarray:
    return join(v) @ np.concatenate([join(row) for row in rows], 1)


def band(v: np.ndarray, weights: np.ndarray) -> np.ndarray:
    width, listed = join(v).shape[-1], np.ravel(weights)
    return join(v) @ sum(weight * np.eye(width, k=index - len(listed) // 2) for index, weight in enumerate(listed))


def above(v: np.ndarray, reach: np.ndarray) -> np.ndarray:
    index = np.arange(join(v).shape[-1])
    return join(v) @ np.triu(np.exp(-np.maximum(index - index[:, None] - 1, 0) / np.ravel(reach)[0]), 1)


def below(v: np.ndarray, reach: np.ndarray) -> np.ndarray:
    return above(join(v)[..., ::-1], reach)[..., ::-1]


def shift(v: np.ndarray, steps: int) -> np.ndarray:
    return np.roll(join(v), steps, -1)


def pairwise(dest: np.ndarray, source: np.ndarray) -> np.ndarray:
    """The dot product of each destination's vector with each source's, as `[episode, dest, source]`."""
    return join(dest) @ join(source).swapaxes(1, 2)


def by_offset(values: np.ndarray, n_positions: int) -> np.ndarray:
    """From a value for each offset, the most negative first, to one for each destination and source."""
    index = np.arange(n_positions)
    return np.broadcast_to(np.ravel(values), 2 * n_positions - 1)[index[:, None] - index + n_positions - 1]


def within(visible: np.ndarray, window: int) -> np.ndarray:
    return np.triu(np.tril(visible, window - 1), 1 - window)


def gather(values: np.ndarray, score: np.ndarray, visible: np.ndarray, linear: bool = False) -> np.ndarray:
    """The weighted mean of the values at the sources that each destination may see."""
    weights = np.where(visible, score, 0) if linear else softmax(np.where(visible[None], score, -np.inf))
    return weights @ (join(values) * np.ones((1, len(visible), 1)))
