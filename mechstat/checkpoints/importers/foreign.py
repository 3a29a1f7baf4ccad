"""Other people's files: reading them without unpickling code, and telling whose format they are."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from mechstat.checkpoints.importers import hooked_transformer, icl_transformer
from mechstat.core.errors import MechstatError, require
from mechstat.core.files import refuse_lfs_pointer
from mechstat.transformer.model import Model

# A HookedTransformerConfig's fields include NumPy numbers. These names, old and new, can build nothing else.
_NUMPY_NUMBERS: list[Any] = [
    *((np.float64().__reduce__()[0], f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def read_foreign(path: Path, config: Any) -> Model:
    contents = _read_tensors(path)
    if isinstance(contents, Mapping) and icl_transformer.recognises(contents):
        require(config is None, f"{path} stores its own config. Leave out config=.")
        return icl_transformer.convert(contents, path)
    if isinstance(contents, Mapping) and hooked_transformer.recognises(contents):
        return hooked_transformer.convert(contents, path, config)
    found = f"the keys {list(contents)[:4]}" if isinstance(contents, Mapping) else f"a {type(contents).__name__}"
    raise MechstatError(
        f"{path} holds {found}, which is neither a HookedTransformer's state dict nor a checkpoint of Chaudhry "
        "and Gadkari's. Build the model in TransformerLens and pass it to mechstat.wrap."
    )


def _read_tensors(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
    except OSError as error:
        raise MechstatError(f"Can't read {path}: {error.strerror or error}.") from error
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_NUMPY_NUMBERS):
            return torch.load(path, weights_only=True, map_location="cpu")
    except Exception as error:  # a damaged pickle can raise nearly anything
        pickled = re.search(r"GLOBAL ([\w.]+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if pickled:
            raise MechstatError(
                f"{path} holds a pickled {pickled[1]}, and opening that could run any code. Where it is "
                "trusted, save only tensors and plain values: torch.save(model.state_dict(), path)."
            ) from None
        raise MechstatError(f"{path} is truncated, damaged or not a checkpoint ({type(error).__name__}).") from error
