"""From a program's expressions to combinations of slots."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.programs.functions import ELEMENTWISE, FUNCTIONS
from mechstat.programs.nodes import Call, Name, Node, Varies
from mechstat.programs.running import evaluate, fixed_value
from mechstat.transformer.compiling.stream import Combination, Stream, slots_in

#: Linear in all their arguments, and linear in the first with the others constant.
_LINEAR = ("+", "-", "negative", "join", "part", "sum", "shift", "source")
_WITH_CONSTANTS = ("table", "band", "above", "below")


class Lowering:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.variables: dict[str, Combination] = {}
        #: The number of the line that is being lowered.
        self.line = 0
        # What recurs is computed once.
        self._known: dict[Node, Combination] = {}
        self._one_hot_position: Combination | None = None

    def lowered(self, node: Node) -> Combination:
        if isinstance(node, Name) and node.name in self.variables:
            return self.variables[node.name]
        if node.varies == Varies.NEVER:
            return self.by_offset(node, torch.zeros(1))
        if node not in self._known:
            self._known[node] = self._call(node) if isinstance(node, Call) and node.arguments else self._input(node)
        return self._known[node]

    def by_offset(self, node: Node, offsets: Float[Tensor, " offset"]) -> Float[Tensor, "offset width"]:
        """The values of what is constant, or of the offset alone."""

        def leaf(each: Node) -> Tensor:
            is_variable = isinstance(each, Name) and each.name in self.variables
            return self.lowered(each)[None, :1] if is_variable else fixed_value(each, offsets)

        return evaluate(node, leaf)[0].expand(len(offsets), -1)

    def one_hot_position(self) -> Combination:
        if self._one_hot_position is None:
            embedding = self._stream.embedding
            self._one_hot_position = self._embedded(embedding.basis[:, embedding.n_features :])
        return self._one_hot_position

    def outer(self, a: Combination, b: Combination) -> Combination:
        return self._product(a.repeat_interleave(b.shape[1], 1), b.repeat(1, a.shape[1]))

    def _input(self, node: Node) -> Combination:
        inputs = self._stream.embedding.inputs
        if isinstance(node, Name) and node.name in inputs:
            return self._embedded(inputs[node.name])
        return self._embedded(fixed_value(node, inputs["position"][:, 0])[0])

    def _embedded(self, on_probes: Float[Tensor, "probe_row width"]) -> Combination:
        parts = [self._stream.embedded(coordinate) for coordinate in on_probes.T]
        assert all(part is not None for part in parts), "Every input is linear in an encoding's features."
        return self._stream.joined([part for part in parts if part is not None])

    def _call(self, node: Call) -> Combination:
        stream, name, compute = self._stream, node.function, FUNCTIONS[node.function].compute
        assert compute is not None
        lowered = [self.lowered(argument) for argument in node.arguments]
        arguments = [stream.padded(each) for each in lowered]
        a, b = arguments[0], arguments[-1]
        # The slots take the place of the positions, so a linear function acts on a combination as it does on a value.
        if name in _LINEAR:
            return compute(*(each[None] for each in arguments), *node.indices)[0]
        if name in _WITH_CONSTANTS:
            return compute(a[None], *(each[None, :1] for each in arguments[1:]))[0]
        if name in ELEMENTWISE and name != "square":
            return self._elementwise(name, a)
        match name:
            case "*" | "square":
                return self._product(a, b)
            case "/":
                reciprocals = [stream.applied(torch.reciprocal, each, self.line) for each in b.split(1, 1)]
                return self._product(a, stream.joined(reciprocals))
            case "dot":
                return self._product(a, b).sum(1, keepdim=True)
            case "outer":
                return self.outer(a, b)
            case "norm":
                whole = stream.joined(arguments)
                return self._elementwise("sqrt", self._product(whole, whole).sum(1, keepdim=True))
            case "max" | "min":
                excess = self._elementwise("relu", a - b)
                return stream.padded(b) + excess if name == "max" else stream.padded(a) - excess
        # Any other function is fitted as it stands, a coordinate at a time.
        whole, widths = stream.joined(arguments), [each.shape[1] for each in arguments]

        def coordinate(index: int) -> Combination:
            return stream.applied(lambda rows: compute(*rows.split(widths, 1))[:, index, None], whole, self.line)

        return stream.joined([coordinate(index) for index in range(node.width)])

    def _elementwise(self, name: str, a: Combination) -> Combination:
        return self._stream.joined([self._stream.applied(ELEMENTWISE[name], each, self.line) for each in a.split(1, 1)])

    def _product(self, a: Combination, b: Combination) -> Combination:
        stream, parts = self._stream, []
        left, right = torch.broadcast_tensors(stream.padded(a), stream.padded(b))
        for u, v in zip(left.split(1, 1), right.split(1, 1), strict=True):
            if not slots_in(u):
                parts.append(u[0] * v)
            elif not slots_in(v):
                parts.append(u * v[0])
            else:
                pair = torch.cat([u, v], 1)
                parts.append(stream.applied(lambda rows: rows.prod(1, keepdim=True), pair, self.line, is_product=True))
        return stream.joined(parts)
