"""Names and comments for a draft's variables. Each says what the line does, or what the variable was seen to track."""

from collections.abc import Iterator, Mapping
from itertools import chain, count
from operator import itemgetter
from string import ascii_lowercase

from mechstat.analysis.decompile.search.draft import Slot
from mechstat.analysis.decompile.search.expressions import FIRST, ONE, Expr
from mechstat.analysis.decompile.search.scales import Scales
from mechstat.analysis.decompile.search.trial import Trial
from mechstat.analysis.decompile.search.writing import Label, named_in
from mechstat.analysis.decompile.tracking import Seen, Tracked
from mechstat.programs.listing import OUTPUT

# A gather is named for one source if that has nearly all of its weight, and its comment tells of one with much.
_NEARLY_ALL, _MUCH = 0.8, 0.3
# A variable is named for a statistic, and not only said to track it, from this R² on.
_NAMED_FOR = 0.85
# In R², how much better than its parts a variable must track a statistic for that to be said again.
_BETTER = 0.1
_MOST_CLAUSES = 3
_DATA = ("token", "x", "y", "label")
_OF_FUNCTIONS = {
    "log": "log_{}",
    "tanh": "squashed_{}",
    "sigmoid": "gate",
    "relu": "clipped_{}",
    "square": "squared_{}",
    "rsqrt": "scale",
    "above": "above_{}",
    "below": "below_{}",
    "fixed": "mask",
}


def labels_of(trial: Trial, seen: Mapping[Expr, Seen] = {}, of_inputs: Mapping[str, Tracked] = {}) -> dict[Expr, Label]:
    """For each of `named_in(trial.draft)`, in that order."""
    return _Namer(trial, seen, of_inputs).labels


def stems_of(trial: Trial) -> dict[Expr, str]:
    """The names by structure alone, before any is told apart from another."""
    return _Namer(trial, {}, {}).stems


class _Namer:
    def __init__(self, trial: Trial, seen: Mapping[Expr, Seen], of_inputs: Mapping[str, Tracked]) -> None:
        self._trial, self._draft, self._of_inputs = trial, trial.draft, of_inputs
        self._sizes = Scales(trial.draft, trial.drill).of_terms()
        self._tracked: dict[Expr, Tracked] = {}
        self.labels: dict[Expr, Label] = {}
        self.stems: dict[Expr, str] = {}
        for expr in named_in(trial.draft):
            self.labels[expr] = self._label(expr, seen.get(expr))

    def _label(self, expr: Expr, seen: Seen | None) -> Label:
        stem, comment = self._of_gather(expr) if expr.operation == "gathered" else self._of_map(expr)
        self.stems[expr] = stem
        if expr == self._draft.output:
            return Label(OUTPUT, comment)
        if seen and seen.tracked and self._is_news(expr, seen.tracked):
            self._tracked[expr] = tracked = seen.tracked
            is_named_for_it = tracked.r_squared >= _NAMED_FOR and tracked.name.isidentifier()
            name = self._unused(f"like_{tracked.name}" if is_named_for_it else stem)
            return Label(name, comment, f"{name} {tracked.sentence}")
        if seen and expr.width == 1 and expr.operation != "gathered" and not comment:
            is_only_at_queries = self._draft.stages[expr] == self._draft.last_stage
            low, high = (float(f"{end:.2g}") for end in (seen.usual_at_queries if is_only_at_queries else seen.usual))
            comment = f"mostly {low:zg} to {high:zg}"
        return Label(self._unused(stem), comment)

    def _unused(self, stem: str) -> str:
        """Repeats get letters, since a number would read as an offset or an order."""
        taken = {label.name for label in self.labels.values()}
        suffixes = (f"_{letter * length}" for length in count(1) for letter in ascii_lowercase[1:])
        return next(stem + suffix for suffix in chain([""], suffixes) if stem + suffix not in taken)

    def _is_news(self, expr: Expr, tracked: Tracked) -> bool:
        """It isn't, if the variable only inherits the statistic from one that it is made of."""
        parts = self._draft.below(expr)
        inherited = [self._tracked[part] for part in parts if part in self._tracked]
        # A gather reads the inputs of other positions, so what it shares with its own is still news.
        if expr.operation != "gathered":
            inputs = [part.details[0] for part in parts if part.operation == "given"]
            inherited += [self._of_inputs[name] for name in inputs if name in self._of_inputs]
        return all(each.name != tracked.name or each.r_squared + _BETTER < tracked.r_squared for each in inherited)

    def _of_gather(self, expr: Expr) -> tuple[str, str]:
        score, value = expr.arguments
        noun, terms = self._noun(value), self._draft.sums[score]
        if self._draft.linear:
            return f"summed_{noun}", ""
        if not terms and (window := self._draft.window_of(score)):
            return f"mean_{noun}", f"the mean within {window} positions"
        if not terms:
            return f"mean_{noun}", "the mean so far" if self._trial.drill.causal else "the mean of all positions"
        (share, reach), term = max(((self._share_of_weight(score, term), term) for term in terms), key=itemgetter(0))
        remarks = []
        if share >= _MUCH:
            (stem, place), caveat = _place(term), "" if reach >= _NEARLY_ALL else ", where there is one"
            remarks.append(f"{share:.0%} of the weight is {place}{caveat}")
            if share >= _NEARLY_ALL:
                # What a gather has fetched keeps that in its name, or two steps back would read as one.
                return stem.format(self.stems[value] if value.operation == "gathered" else noun), remarks[0]
        clauses = list(dict.fromkeys(self._clauses(score)))
        if {"that are far", "that are near"} <= set(clauses):
            clauses = [clause for clause in clauses if not clause.startswith("that are")]
        if clauses:
            remarks.append(f"favours sources {', and '.join(clauses[:_MOST_CLAUSES])}")
        is_by_content = any(part.details[0] in _DATA for part in self._draft.below(score) if part.operation == "given")
        return f"{'matched' if is_by_content else 'pooled'}_{noun}", "; ".join(remarks)

    def _share_of_weight(self, score: Expr, term: Expr) -> tuple[float, float]:
        """On the one source that the term singles out, and the share of destinations that have such a source."""
        _, source, related = term.arguments
        weights = self._trial.score(score)[0].softmax(-1).mean(0)
        if source in FIRST:
            return float(weights[:, 0].mean()), 1.0
        if related == ONE or related.details[0] not in ("back", "mirror"):
            return 0.0, 0.0
        picked = self._trial.related(related, score) * self._trial.visible(score)
        return float((weights * picked).sum() / picked.sum().clamp_min(1)), float(picked.sum() / len(picked))

    def _clauses(self, score: Expr) -> Iterator[str]:
        """What each term does, all else being equal, for those that can be said in words. The strongest come first."""
        terms = self._draft.sums[score]
        for term in sorted(terms, key=lambda term: -self._strength(score, term)):
            (dest, source, related), is_positive = term.arguments, terms[term] > 0
            here, there = self._name(dest), self._name(source)
            if dest == source == ONE and related != ONE and len(related.details) == 1:
                yield "that are far" if is_positive else "that are near"
            elif source in FIRST and dest == ONE:
                yield "at position 0" if is_positive else "past position 0"
            elif there and dest == ONE:
                yield f"whose {there} is {'high' if is_positive else 'low'}"
            elif there and here and dest.width > 1:
                yield f"whose {there} is {'like' if is_positive else 'unlike'} {here} here"
            elif there and here and dest.operation != "given":
                yield f"whose {there} times {here} here is {'high' if is_positive else 'low'}"

    def _strength(self, score: Expr, term: Expr) -> float:
        """How far the weights move without it."""
        rest = {other: constant for other, constant in self._draft.sums[score].items() if other != term}
        without = Trial(self._draft.with_terms(score, rest), self._trial.drill)
        return float((self._trial.score(score).softmax(-1) - without.score(score).softmax(-1)).abs().mean())

    def _of_map(self, expr: Expr) -> tuple[str, str]:
        if expr == self._draft.output:
            return OUTPUT, ""
        noun, parts = self._noun(expr), self._draft.parts_of(expr)
        match expr.operation:
            case "dot" if parts[0] == parts[1]:
                about = self._name(parts[0])
                return f"size_of_{self._noun(parts[0])}", about and f"the squared length of {about}"
            case "dot":
                return "overlap", ""
            case "product":
                is_scaled = parts[0].width < parts[1].width or any(map(self._only_scales, parts))
                return f"scaled_{noun}" if is_scaled else "product", ""
            case "sum" if self._only_scales(expr):
                return "factor", ""
            case "sum":
                nouns = {self._noun(part) for part in parts}
                return f"adjusted_{noun}" if len(nouns) == 1 or abs(self._leader(expr)[1]) == 1 else "blend", ""
        return _OF_FUNCTIONS[expr.operation].format(noun), ""

    def _noun(self, expr: Expr) -> str:
        """What it is mainly made of."""
        parts = self._draft.parts_of(expr)
        match expr.operation:
            case "given" if expr.details[0] in _DATA:
                return str(expr.details[0])
            case "given" | "at":
                return "place"
            case "fixed" | "rsqrt" | "sigmoid":
                return {"fixed": "one", "rsqrt": "scale", "sigmoid": "gate"}[expr.operation]
            case "dot":
                return "size" if parts[0] == parts[1] else "overlap"
            case "gathered":
                return self._noun(parts[1])
            case "sum":
                return "factor" if self._only_scales(expr) else self._noun(self._leader(expr)[0])
            case "product" if parts[0].width < parts[1].width and parts[1].operation != "fixed":
                return self._noun(parts[1])
            case "product":
                nouns = {self._noun(part) for part in parts if not self._only_scales(part)}
                return "product" if len(nouns) > 1 else nouns.pop() if nouns else "factor"
        return self._noun(parts[0])

    def _only_scales(self, expr: Expr) -> bool:
        if expr.operation == "sum":
            return expr.width == 1 and (
                self._leader(expr)[0] == ONE or all(map(self._only_scales, self._draft.sums[expr]))
            )
        return self._noun(expr) in ("place", "one", "scale", "gate", "factor")

    def _leader(self, total: Expr) -> tuple[Expr, float]:
        """A sum's largest term, and its constant."""
        return max(self._draft.sums[total].items(), key=lambda term: abs(term[1]) * self._sizes[Slot(total, term[0])])

    def _name(self, expr: Expr) -> str:
        if expr.operation == "given":
            return str(expr.details[0])
        if expr.operation == "shift" and (name := self._name(expr.arguments[0])):
            return f"shift({name}, {expr.details[0]})"
        return self.labels[expr].name if expr in self.labels else ""


def _place(term: Expr) -> tuple[str, str]:
    match term.arguments[2].details:
        case ("back", 0):
            return "own_{}", "on this position"
        case ("back", 1):
            return "previous_{}", "on the previous position"
        case ("back", offset):
            side = "back" if offset > 0 else "ahead"
            return f"{{}}_{abs(offset)}_{side}", f"{abs(offset)} {side}"
        case ("mirror", total):
            return "mirrored_{}", f"on position {total} minus this one"
    return "first_{}", "on the first position"
