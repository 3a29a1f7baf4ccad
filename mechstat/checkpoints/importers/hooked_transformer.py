"""Saved HookedTransformer state dicts. They open under TransformerLens 4 too, where that class is gone."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mechstat.checkpoints.folder import set_weights
from mechstat.core.errors import MechstatError, require
from mechstat.core.files import read_bytes
from mechstat.core.forms import Tokens
from mechstat.core.outputs import Categorical
from mechstat.transformer.hooked_config import config_fields, is_on, to_architecture
from mechstat.transformer.model import Model


def recognises(contents: Mapping[str, Any]) -> bool:
    return bool(_parts_with(contents, "embed.W_E"))


def convert(contents: Mapping[str, Any], path: Path, config: Any) -> Model:
    state_dicts = _parts_with(contents, "embed.W_E")
    require(len(state_dicts) == 1, f"{path} holds {len(state_dicts)} state dicts. Save the one you mean alone.")
    weights = state_dicts[0]
    fields = config_fields(_stored_config(contents, path) if config is None else config)
    # The weights' shapes expose any other wrong size, but they fit every activation equally well.
    require(
        fields.get("act_fn") or is_on(fields, "attn_only"),
        f"The config for {path} doesn't say its act_fn, and the weights can't tell. Add that field.",
    )
    try:
        vocab, n_outputs = len(weights["embed.W_E"]), len(weights["unembed.b_U"])
        n_ctx = len(weights["pos_embed.W_pos"]) if "pos_embed.W_pos" in weights else fields["n_ctx"]
    except (KeyError, TypeError) as error:
        raise MechstatError(f"{path} is not a whole HookedTransformer state dict: {error!r}.") from error
    require(
        n_outputs > 1,
        f"{path} has one output, and doesn't say whether that is a logit or a mean. "
        "Build the model with mechstat.Model.from_config(config, task), and call its load_state_dict.",
    )
    form, output = Tokens(vocab, n_ctx), Categorical(n_outputs)
    model = Model(to_architecture({"n_ctx": n_ctx} | fields, form, output), form, output)
    set_weights(model, weights, path)
    return model


def _stored_config(contents: Mapping[str, Any], path: Path) -> Any:
    """In the same file under any key, or in a JSON file next to it."""
    stored = _parts_with(contents, "d_model")
    require(len(stored) <= 1, f"{path} holds several configs. Pass the one you mean as config=.")
    if stored:
        return stored[0]
    for sibling in (path.with_suffix(".json"), path.with_name("config.json")):
        if sibling.is_file():
            try:
                return json.loads(read_bytes(sibling))
            except ValueError as error:
                raise MechstatError(f"The config {sibling} is not valid JSON: {error}.") from error
    raise MechstatError(
        f"{path} is a bare state dict, which doesn't say its activation or its attention's direction. "
        f"Pass config=, or put the config's fields in {path.with_suffix('.json')}."
    )


def _parts_with(contents: Mapping[str, Any], key: str) -> list[Mapping[str, Any]]:
    return [part for part in (contents, *contents.values()) if isinstance(part, Mapping) and key in part]
