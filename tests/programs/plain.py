"""The language as its reference describes it, for one episode and one pair of positions at a time.

It shares nothing with mechstat: Python evaluates our own test texts, and no score is multiplied out.
"""

import ast
from functools import cache

import numpy as np
import scipy.special


def _join(*parts):
    return np.concatenate([np.atleast_1d(part) for part in parts]).astype(float)


def _band(vector, weights):
    result, reach = np.zeros(len(vector)), len(weights) // 2
    for source, value in enumerate(vector):
        for steps in range(-reach, reach + 1):
            if 0 <= source + steps < len(vector):
                result[source + steps] += weights[reach + steps] * value
    return result


def _fading(vector, reach, direction):
    result = np.zeros(len(vector))
    for source, value in enumerate(vector):
        for target in range(len(vector)):
            steps = direction * (target - source)
            if steps > 0:
                result[target] += value * np.exp(-(steps - 1) / reach)
    return result


FUNCTIONS = {
    **{name: getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "square", "tanh")},
    "relu": lambda a: np.maximum(a, 0),
    "sigmoid": scipy.special.expit,
    "step": lambda a: 1.0 * (a > 0),
    "max": np.maximum,
    "min": np.minimum,
    "sum": lambda v: _join(np.sum(v)),
    "dot": lambda u, v: _join(_join(u) @ _join(v)),
    "norm": lambda *parts: _join(np.linalg.norm(_join(*parts))),
    "softmax": lambda v: scipy.special.softmax(_join(v)),
    "outer": lambda u, v: np.kron(u, v),
    "table": lambda v, entries: v @ entries.reshape(len(v), -1),
    "band": _band,
    "above": lambda v, reach: _fading(v, reach, 1),
    "below": lambda v, reach: _fading(v, reach, -1),
    "shift": lambda v, steps: np.array([v[(index - steps) % len(v)] for index in range(len(v))]),
    "_join": _join,
}


class _Rewriting(ast.NodeTransformer):
    """Lists and coordinates give vectors, and `source` gets its argument unevaluated."""

    def visit_List(self, node):
        return ast.Call(ast.Name("_join", ast.Load()), self.generic_visit(node).elts, [])

    def visit_Subscript(self, node):
        return ast.Call(ast.Name("_join", ast.Load()), [self.generic_visit(node)], [])

    def visit_Call(self, node):
        if node.func.id == "source":
            return ast.Call(node.func, [ast.Constant(ast.unparse(node.args[0]))], [])
        return self.generic_visit(node)


@cache
def _function_of_scope(source):
    code = compile(ast.unparse(_Rewriting().visit(ast.parse(source, mode="eval"))), "<test>", "eval")
    return lambda scope: _join(eval(code, FUNCTIONS, scope))


def _positions(signature, inputs):
    """What each position holds, and which positions answer."""
    if "tokens" in inputs:
        prefix = 2 if "prefix=2" in signature else 0
        held = [{"token": np.zeros(3)}] * prefix + [{"token": np.eye(3)[token]} for token in inputs["tokens"]]
        return held, range(prefix, len(held))
    if "joined" in signature:
        held = [{"x": x, "y": y, "is_query": 0} for x, y in zip(inputs["x"], inputs["y"], strict=True)]
        return [*held[:-1], held[-1] | {"y": 0, "is_query": 1}], range(len(held))
    if "y" in inputs:
        held = []
        for x, y in zip(inputs["x"], inputs["y"], strict=True):
            held += [{"x": x, "y": 0, "is_y": 0}, {"x": 0 * x, "y": y, "is_y": 1}]
        return held, range(0, len(held), 2)
    if "x" in inputs:
        return [{"x": x} for x in inputs["x"]], range(len(inputs["x"]))
    classes, held = np.eye(3 if "n_classes=3" in signature else 2), []
    unlabelled = {"label": 0 * classes[0], "y": 0, "is_query": 0, "is_y": 0}
    for x, y in zip(inputs["context_x"], inputs["context_y"].astype(int), strict=True):
        labelled = unlabelled | {"label": classes[y], "y": 2 * y - 1}
        if "interleaved" in signature:
            held += [unlabelled | {"x": x}, labelled | {"x": 0 * x, "is_y": 1}]
        else:
            held += [labelled | {"x": x}]
    return [*held, unlabelled | {"x": inputs["query_x"], "is_query": 1}], [len(held)]


def _gather(call, scopes, causal):
    keywords = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    score, weights = _function_of_scope(keywords.get("score", "0")), np.zeros((len(scopes), len(scopes)))
    for dest, here in enumerate(scopes):
        seen = range(dest + 1 if causal else len(scopes))
        seen = [source for source in seen if abs(dest - source) < int(keywords.get("window", len(scopes)))]
        for source in seen:
            there = scopes[source]
            relations = {
                "first": float(source == 0),
                "distance": abs(dest - source),
                "back": lambda steps, offset=dest - source: float(offset == steps),
                "mirror": lambda total, own=dest + source: float(own == total),
                "source": lambda text, there=there: _function_of_scope(text)(there),
            }
            (weights[dest, source],) = score(here | relations)
        if "linear" not in keywords:
            weights[dest, seen] = scipy.special.softmax(weights[dest, seen])
    return [weights @ np.array([*map(_function_of_scope(ast.unparse(value)), scopes)]) for value in call.args]


def run(text, episode, swapped=None):
    """Every variable as `[position, width]`, and the output at the queries. `swapped` overrides some variables."""
    signature, *lines = ast.parse(text).body
    signature = ast.unparse(signature)
    held, queries = _positions(signature, {name: value[0].numpy() for name, value in episode.inputs.items()})
    scopes = [
        {name: _join(value) for name, value in (each | {"position": index}).items()}
        | {"at": lambda wanted, index=index: _join(index == wanted)}
        for index, each in enumerate(held)
    ]
    variables = {}
    for line in lines:
        names = [node.id for node in ast.walk(line.targets[0]) if isinstance(node, ast.Name)]
        if ast.unparse(line.value).startswith("gather("):
            values = _gather(line.value, scopes, causal="bidirectional" not in signature)
        else:
            values = [np.array([*map(_function_of_scope(ast.unparse(line.value)), scopes)])]
        for name, value in zip(names, values, strict=True):
            variables[name] = (swapped or {}).get(name, value)
            for scope, row in zip(scopes, variables[name], strict=True):
                scope[name] = row
    return variables, variables["output"][list(queries)]
