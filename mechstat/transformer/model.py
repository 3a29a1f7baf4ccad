"""mechstat.Model: one hooked transformer for every input form, output kind and norm placement."""

from typing import Any, Self

import pandas as pd

from mechstat.core.cores import Workers
from mechstat.core.forms import Form
from mechstat.core.outputs import Output
from mechstat.core.task import Task, check_declared
from mechstat.subject.subject import Subject
from mechstat.transformer.backend import NetworkBackend
from mechstat.transformer.config import Architecture, Initialisation
from mechstat.transformer.encodings import FormEncoding
from mechstat.transformer.hooked_config import HOOK_FLAGS, config_fields, is_on, to_architecture
from mechstat.transformer.initialise import initialise
from mechstat.transformer.network import Network
from mechstat.transformer.watched import stock


@stock
class Model(Network, Subject):
    """A transformer with HookedTransformer's hook names, weight layout and state-dict keys.

    Get one from `mechstat.load`, `mechstat.train` or `Model.from_config`.
    """

    encoding: FormEncoding[Any]

    def __init__(self, architecture: Architecture, form: Form, output: Output, task: Task | None = None) -> None:
        super().__init__(architecture, form, output)
        self.task, self.meta = task, {}
        if task is not None:
            self.check_fits(task)

    @classmethod
    def from_config(cls, cfg: Any, task: Task, **fields: Any) -> Self:
        """An untrained model for a task.

        Args:
            cfg: A HookedTransformerConfig, a TransformerBridgeConfig or a dict of their fields. Any field
                that would change the computation and that this class can't honour is refused by name.
            fields: Override the config, or say what it can't: `norm_placement`, `label_binding`,
                `positions`, `relative_positions`, `attention_type` and `n_distinct_layers`.
        """
        check_declared(task)
        if fields.get("window_size"):  # as in a recipe, it needs no switch
            fields.setdefault("use_local_attn", True)
        fields = config_fields(cfg) | fields
        model = cls(to_architecture(fields, task.form, task.output), task.form, task.output, task)
        initialise(model, Initialisation(), fields.get("seed") or 0)
        for flag in HOOK_FLAGS:
            getattr(model, f"set_{flag}")(is_on(fields, flag))
        return model.to(fields.get("device") or "cpu")

    def __repr__(self) -> str:
        shape, meta = self.shape, self.meta
        origin = "".join(f", {key} {meta[key]:,}" for key in ("seed", "step") if isinstance(meta.get(key), int))
        size = sum(weight.numel() for weight in self.parameters())
        return (
            f"mechstat.Model {meta.get('name', '(unnamed)')}{origin}\n"
            f"  layers: {shape.n_layers}, heads: {shape.n_heads}, width: {shape.d_model}, parameters: {size:,}\n"
            f"  task: {self.task or f'none given, for inputs {self.encoding.form}'}"
        )

    @property
    def history(self) -> pd.DataFrame:
        """One row per evaluation during training. Empty for a model that mechstat didn't train."""
        return pd.DataFrame(self.meta.get("history", []))

    @property
    def backend(self) -> NetworkBackend:
        return NetworkBackend(self)

    def workers(self) -> Workers:
        return Workers.available() if self.device.type == "cpu" and self.backend.parts() else Workers()

    def untrained(self) -> "Model | None":
        if len(self.blocks) != self.architecture.n_layers:
            return None
        twin = Model(self.architecture, self.encoding.form, self.output, self.task)
        settings = Initialisation.parse(self.meta.get("recipe", {}).get("init", {}), "The stored recipe")
        initialise(twin, settings, self.meta.get("seed") or 0)
        return twin.to(self.backend.parameter)
