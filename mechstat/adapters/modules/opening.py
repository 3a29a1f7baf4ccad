"""From a live module and the arguments of `wrap` to an encoding and a backend."""

import inspect
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mechstat.adapters.hooked.calling import InputsFunction, Reading, call
from mechstat.adapters.hooked.live import LiveBackend
from mechstat.adapters.modules.encoding import Answers, ModuleEncoding, arguments, find_layout, inputs_by_name
from mechstat.adapters.modules.site_map import SiteMap
from mechstat.adapters.modules.survey import Survey
from mechstat.adapters.modules.view import view_of_module
from mechstat.adapters.temporary import turn
from mechstat.adapters.token_model import TokenModel, shortened
from mechstat.adapters.vocabulary import TokenIds, Vocabulary
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.outputs import Binary, Output
from mechstat.core.task import Task, sample_blocks
from mechstat.subject.layout import ALL_ROWS, as_rows
from mechstat.subject.sites import EMBEDDING, Stream


@torch.no_grad()
def open_module(
    module: nn.Module, task: Task, site_map: SiteMap, inputs: InputsFunction | None, answers: Answers
) -> tuple[ModuleEncoding, LiveBackend]:
    points, like = site_map.points(module), next(module.parameters(), None)
    require(inputs is None or callable(inputs), "inputs= takes a function from episodes to the module's inputs.")
    require(like is not None, "This module has no weights. Wrap a function from episodes to its predictions.")
    assert like is not None
    inputs, episodes = inputs or inputs_by_name(module, task.form), _probe_episodes(task)

    def embed(some: Episodes) -> Stream:
        return survey.runner.stream(arguments(inputs, some, like.device, like.dtype), EMBEDDING, {})

    with turn(module):
        survey = Survey(module, points, arguments(inputs, episodes, like.device, like.dtype), len(episodes))
        layout = find_layout(task, survey.n_positions, answers, episodes, embed)
    encoding = ModuleEncoding(task, inputs, layout)
    positions = layout.answer_positions()
    reading = Reading.of(survey.output, (len(episodes), layout.n_positions), positions, task.output.width)
    reading = _for_output(reading, reading.whole(survey.output, len(episodes)), task.output)

    def probe(weight: Tensor) -> Any:
        return encoding.encode(episodes, weight.device, weight.dtype)

    look = partial(view_of_module, module, site_map, reading, as_rows(positions), None)
    return encoding, LiveBackend(module, look, probe)


def _probe_episodes(task: Task) -> Episodes:
    """So many that their axis can be told from any other by its size."""
    length = next(iter(task.form.shapes().values()))[0]
    likely = {task.output.width, *(factor * length + extra for factor in (1, 2) for extra in (-1, 0, 1, 2))}
    return next(sample_blocks(task, min(set(range(4, 16)) - likely), 0, "probe"))


def _for_output(reading: Reading, output: Tensor, kind: Output) -> Reading:
    width = output.shape[-1]
    is_pair = isinstance(kind, Binary) and width == 2
    require(
        width == kind.width or is_pair,
        f"The task's {kind} needs {kind.width} output{'s' * (kind.width > 1)} at each answer, and the module gives "
        f"{width}. Put it inside a module of your own that returns the right ones.",
    )
    sums_to_one = width > 1 and (output >= 0).all() and torch.allclose(output.sum(-1), output.new_ones(()))
    require(not sums_to_one, "This module returns probabilities, and the analyses read logits. Leave out its softmax.")
    return replace(reading, contrast=is_pair)


class TokenModule(TokenModel):
    """A module that is called with token ids, such as a nanoGPT."""

    def __init__(self, module: nn.Module, site_map: SiteMap, tokenizer: Any) -> None:
        self._module, self._site_map, self.name = module, site_map, type(module).__name__
        require(self.takes(module), f"A template needs a model that reads tokens, and this {self.name} has no table.")
        tables = _tables(module)
        size = tables.get("wte", next(iter(tables.values()))).num_embeddings
        self.vocabulary = Vocabulary(size, tables["wpe"].num_embeddings if "wpe" in tables else sys.maxsize, tokenizer)

    @staticmethod
    def takes(module: nn.Module) -> bool:
        return bool(_tables(module))

    def n_outputs(self, probe: TokenIds) -> int:
        output, reading = self._tried(probe)
        return reading.whole(output, len(probe)).shape[-1]

    def backend(self, symbols: list[int], outputs: list[int], probe: TokenIds) -> LiveBackend:
        reading = replace(self._tried(probe)[1], columns=outputs)
        look = partial(view_of_module, self._module, self._site_map, reading, ALL_ROWS, symbols)
        return LiveBackend(self._module, look, lambda weight: probe)

    @torch.no_grad()
    def _tried(self, probe: TokenIds) -> tuple[Tensor, Reading]:
        with turn(self._module):
            output = call(self._module, probe)
        return output, Reading.of(output, probe.shape, None, 0)


class HuggingFaceModel(TokenModule):
    def __init__(self, model: Any, site_map: SiteMap, tokenizer: Any) -> None:
        require(
            not model.config.is_encoder_decoder and model.get_output_embeddings() is not None,
            f"This {type(model).__name__} is no causal language model. Load one with AutoModelForCausalLM, or "
            "give inputs= and answers= to use this one as a plain module.",
        )
        self._module, self._site_map, self.name = model, site_map, model.name_or_path or type(model).__name__
        n_ctx = getattr(model.config, "max_position_embeddings", None) or sys.maxsize
        tokenizer = _stored_tokenizer(model.name_or_path) if tokenizer is None else tokenizer
        self.vocabulary = Vocabulary(model.get_input_embeddings().num_embeddings, n_ctx, tokenizer)

    def n_outputs(self, probe: TokenIds) -> int:
        return super().n_outputs(shortened(probe))

    def backend(self, symbols: list[int], outputs: list[int], probe: TokenIds) -> LiveBackend:
        backend = super().backend(symbols, outputs, shortened(probe))
        backend.check_on(probe)
        return backend


def is_hugging_face(module: nn.Module) -> bool:
    return hasattr(module, "name_or_path") and "input_ids" in inspect.signature(module.forward).parameters


def _tables(module: nn.Module) -> dict[str, nn.Embedding]:
    """By the last part of their names. One of positions comes last, so that it isn't taken for the tokens'."""
    tables = {name.split(".")[-1]: part for name, part in module.named_modules() if isinstance(part, nn.Embedding)}
    return dict(sorted(tables.items(), key=lambda item: "pos" in item[0] or item[0] == "wpe"))


def _stored_tokenizer(name: str) -> Any:
    """None for a model that was built here, or saved without one."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False) if name else None
    except (OSError, ValueError):
        return None
    # Where its files are missing, Hugging Face makes a tokenizer of special tokens alone.
    return tokenizer if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids) else None
