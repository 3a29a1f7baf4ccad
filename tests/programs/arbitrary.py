"""Seeded texts that use all of the language, in no sensible way. Every value in them is finite."""

import random

from programs.kit import text


class _Writer:
    def __init__(self, widths, seed):
        self.widths, self.random = dict(widths), random.Random(seed)
        self.windowed = seed % 4 == 3

    def number(self):
        return self.random.choice(["0", "1", "-1", "2", "2.5e-1", f"{self.random.uniform(-1.5, 1.5):.3f}", "sharp"])

    def numbers(self, count):
        return f"[{', '.join(self.number() for _ in range(count))}]"

    def leaf(self, width):
        fitting = [name for name, own in self.widths.items() if own == width and name != "position"]
        if width == 1:
            fitting += ["at(0)", "at(2)", "(position / 4)"]
        return self.random.choice(fitting) if fitting else f"[{self.leaf(1)}, {self.leaf(width - 1)}]"

    def value(self, width, depth=2):
        """It always varies with the position."""
        if not depth:
            return self.leaf(width)

        def of(own):
            return self.value(own, depth - 1)

        pick = self.random.choice
        ways = [
            lambda: f"({of(width)} {pick('+-*')} {of(width)})",
            lambda: f"({self.number()} {pick('+-*')} {of(width)})",
            lambda: f"({of(width)} * {of(1)})",
            lambda: f"({of(width)} / (1 + square({of(pick([1, width]))})))",
            lambda: f"-{of(width)}",
            lambda: f"{pick(['abs', 'relu', 'sigmoid', 'tanh', 'softmax'])}({of(width)})",
            lambda: f"step({of(width)} - 0.123456)",
            lambda: f"{pick(['log', 'sqrt', 'exp'])}(1.5 + tanh({of(width)}))",
            lambda: f"{pick(['max', 'min'])}({of(width)}, {pick([of(width), self.number()])})",
            lambda: f"shift({of(width)}, {pick([-1, 1, 2])})",
            lambda: f"table({of(2)}, [{self.numbers(width)}, {self.numbers(width)}])",
            lambda: f"({of(width + 2)})[{pick([f'1:{width + 1}', f':{width}', f'-{width}:'])}]",
        ]
        if width == 1:
            ways += [
                lambda: f"dot({of(3)}, {of(3)})",
                lambda: f"sum({of(2)})",
                lambda: f"norm({of(3)}, {of(1)}, 0.5)",
                lambda: f"({of(3)})[{pick([0, 2, -2])}]",
            ]
        else:
            ways += [
                lambda: f"band({of(width)}, {self.numbers(3)})",
                lambda: f"{pick(['above', 'below'])}({of(width)}, 2.5)",
                lambda: f"outer({of(width)}, {of(2)})[1:{width + 1}]",
                lambda: f"[{of(width - 1)}, {self.number()}]",
            ]
        return pick(ways)()

    def score(self, depth=2):
        pick = self.random.choice
        if depth:
            a, b = self.score(depth - 1), self.score(depth - 1)
            return pick([f"({a} + {b})", f"({a} - {b})", f"{a} * {b}", f"-{a}", f"({a} + {b}) / (2 + distance)"])
        width = pick([1, 2, 3])
        here, there = self.value(width, 1), self.value(width, 1)
        relations = ["first", "back(0)", "back(1)", "back(-2)", "mirror(4)", "log(1 + sharp * distance)", self.number()]
        products = [f"dot({here}, source({there}))", f"dot(tanh(source({there})), {here})"]
        return pick([pick(relations), pick(products), pick(products), f"source({self.value(1, 1)})", self.value(1, 1)])

    def gather(self, layer):
        pick, widths = self.random.choice, [self.random.choice([1, 2, 3]) for _ in range(self.random.choice([1, 2]))]
        parts = [self.value(width, 1) for width in widths]
        parts += pick([[], *[[f"score={self.score()}"]] * 3, [f"score=0.1 * {self.score()}", "linear=True"]])
        parts += pick([[], [f'heads="L{layer}H1"'], [f'heads=["L{layer}H2", "L{layer}H0"]']])
        parts += ["window=3"] if self.windowed and layer != 1 else []
        names = [f"g{layer}{index}" for index in range(len(widths))]
        self.widths |= dict(zip(names, widths, strict=True))
        return f"{', '.join(names)} = gather({', '.join(parts)})"


def arbitrary_text(kind, seed):
    writer, lines = _Writer(kind.widths, seed), ["sharp = 1.25"]
    for layer in range(3):
        lines += [writer.gather(layer) + writer.random.choice(["", "  # gathered # so", "#x"])]
        lines += writer.random.choice([[], [""], ["", "# A remark", "#"]])
        width = writer.random.choice([1, 2, 3])
        lines += [f"m{layer} = tanh({writer.value(width)})"]
        writer.widths[f"m{layer}"] = width
    scale = f"(1 + sum(g00) + sum(m2) + sum({writer.random.choice(['g10', 'g20'])}))"
    return text(*lines, f"output = {writer.value(kind.task.output.width)} * {scale}", signature=kind.signature)
