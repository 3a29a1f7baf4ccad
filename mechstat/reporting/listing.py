"""A program as the page shows it: each line with a comment, and what choosing that line shows."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from mechstat.analysis.decompile import proof
from mechstat.analysis.decompile.patterns import weights_of
from mechstat.analysis.decompile.units import units_of
from mechstat.analysis.decompile.wording import WORSE_THAN_EVEN
from mechstat.core.outputs import Output
from mechstat.programs.latex import latex_source
from mechstat.programs.listing import OUTPUT, Gather, Line, Listing
from mechstat.programs.nodes import Call, Name, names_in
from mechstat.programs.printing import definition, text_of
from mechstat.programs.program import listing_of
from mechstat.programs.running import Run, Setting
from mechstat.reporting.diagrams import flow_diagram
from mechstat.reporting.example import Example, rounded
from mechstat.reporting.sections.program import IS_SMALL
from mechstat.reporting.sections.section import rows_of
from mechstat.results.doubts import marked
from mechstat.results.result import Result
from mechstat.results.text import first_value, listed

_INPUTS = {
    "x": "the point",
    "y": "the label as -1 or 1, or the response; 0 where there is none",
    "label": "the label, one-hot",
    "token": "the token, one-hot",
    "position": "the index, from 0",
    "is_query": "1 at the query, and 0 elsewhere",
    "is_y": "1 where a label or a response stands, and 0 elsewhere",
}
_OF_A_MAP = "A map is bound to no part of the model, so it is tested only by the output and by the gathers' swaps."


@torch.no_grad()
def program_view(result: Result, example: Example) -> dict[str, Any]:
    study = example.study
    listing = _commented(listing_of(result.meta["program"]), study.output)
    run = Run.of(Setting.of(listing, example.episode, study.queries), keep_scores=True)
    units = {gather: unit.name for unit in units_of(listing, study.model.shape) for gather in unit.gathers}
    lines = [
        {
            "names": ", ".join(line.names),
            "code": definition(line),
            "comment": _comment(line),
            "is_astray": line in units and _is_astray(result, units[line]),
            "is_gather": isinstance(line, Gather),
            "proof": marked(_proof(result, line, units), result.data.get("doubtful")),
            "values": _values(line, run, example),
            "patterns": _patterns(line, run, example) if isinstance(line, Gather) and line.heads else None,
        }
        for line in listing.lines
    ]
    effects = [result.value(proof.EFFECT.name, unit=units[line]) if line in units else 0 for line in listing.lines]
    read = {name for names in listing.reads.values() for name in names}
    return {
        "signature": str(listing.signature),
        "inputs": {name: _INPUTS.get(name, "an input") for name in listing.signature.widths() if name in read},
        "lines": lines,
        "is_from_a_small_search": IS_SMALL in result.meta["verdicts"],
        "strongest": effects.index(max(effects)),
        "flow": flow_diagram(listing),
        "files": {"txt": _encoded(text_of(listing)), "tex": _encoded(latex_source(listing))},
    }


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode(errors="replace")).decode()


def _comment(line: Line) -> str:
    """Those above it and the one at its end, as one. An indented comment goes on from the one before."""
    text = ""
    for remark in [*(above[1:] for above in line.margin.above if above), f" {line.margin.comment}"]:
        if remark.strip():
            text += (" " if remark.startswith("  ") else "; ") + remark.strip()
    return text.lstrip("; ")


def _commented(listing: Listing, output: Output) -> Listing:
    """The search comments on what it can name. Every other line is described by its form."""
    lines = [
        line if _comment(line) else replace(line, margin=replace(line.margin, comment=_by_form(line, output)))
        for line in listing.lines
    ]
    return replace(listing, lines=tuple(lines))


def _by_form(line: Line, output: Output) -> str:
    if isinstance(line, Gather):
        return ("a total" if line.linear else "a mean") + ", weighted by the score" * (line.score is not None)
    if line.name == OUTPUT:
        return f"the prediction: the {output.quantity}"
    value, read = line.value, listed(names_in(line.value) or ["constants"])
    if isinstance(value, Call) and value.function == "*":
        narrow, wide = sorted(value.arguments, key=lambda argument: argument.width)
        if isinstance(wide, Name) and narrow.width < wide.width:
            return f"{wide.name}, rescaled"
    is_sum = isinstance(value, Call) and value.function in ("+", "-")
    return f"a sum of terms in {read}" if is_sum else f"a function of {read}"


def _is_astray(result: Result, unit: str) -> bool:
    return bool((rows_of(result, proof.PATTERN.name, unit=unit)["value"] < WORSE_THAN_EVEN).any())


def _proof(result: Result, line: Line, units: dict[Gather, str]) -> str:
    if line.names == (OUTPUT,):
        return f"It gives {first_value(rows_of(result, proof.EXPLAINED.name), percent=True)} of the model's output."
    if not isinstance(line, Gather):
        return _OF_A_MAP
    return " ".join(_proof_of_unit(result, units[line]))


def _proof_of_unit(result: Result, unit: str) -> Iterator[str]:
    effect, share, pattern = (
        rows_of(result, each.name, unit=unit) for each in (proof.EFFECT, proof.SHARE, proof.PATTERN)
    )
    yield f"Swapping {unit} moves the model's output by {first_value(effect)}."
    if share["value"].notna().all():
        yield f"Swapping this line in the program predicts {first_value(share, percent=True)} of that."
    if len(pattern) and pattern["value"].notna().all():
        explained = first_value(pattern, percent=True)
        yield f"The line's weights explain {explained} of the real pattern, where uniform attention explains 0."


def _values(line: Line, run: Run, example: Example) -> dict[str, Any]:
    """Each is `[coordinate, place]`, along an episode or, where only one position is used, along several episodes."""
    study, positions = example.study, run.setting.rows_of(line).tolist()
    is_along_episodes = len(positions) == 1
    episodes = study.examples if is_along_episodes else example.episode
    if is_along_episodes:
        run = Run.of(Setting.of(run.setting.listing, episodes, study.queries))
    values = {name: run.values[name].expand(len(episodes), len(positions), -1) for name in line.names}
    if line.names == (OUTPUT,):
        both = {"the program": values[OUTPUT], "the model": study.predict(episodes)}
        values = {name: study.output.centre(each) for name, each in both.items()}
    places = (
        [str(index) for index in range(len(episodes))] if is_along_episodes else [example.labels[p] for p in positions]
    )
    return {
        "axis": "episode, at its query" if is_along_episodes else "position, on one episode",
        "places": places[: example.n_rows],
        "series": [[name, rounded(each.flatten(0, 1)[: example.n_rows].T)] for name, each in values.items()],
        "are_rivals": line.names == (OUTPUT,),
        "cropped": example.cropping(positions),
    }


def _patterns(gather: Gather, run: Run, example: Example) -> dict[str, Any]:
    dests, names = run.setting.rows_of(gather).tolist(), [str(head) for head in gather.heads]
    title = names[0] if len(names) == 1 else f"the mean of its {len(names)} heads"
    return example.beside(gather.heads, dests, weights_of(gather, run.scores[gather])[0]) | {"title": title}
