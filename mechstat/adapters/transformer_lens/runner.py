"""Running a stock TransformerLens model under edits, which only its hook points can make."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformer_lens.hook_points import HookPoint

from mechstat.adapters.hooked.calling import Inputs
from mechstat.adapters.hooked.runner import Runner
from mechstat.adapters.temporary import all_modules, evaluating
from mechstat.adapters.transformer_lens.readers import HeadInput, with_mlp_inputs
from mechstat.adapters.transformer_lens.temporary import attached, watched_by_user, without_hooks
from mechstat.core.errors import Unavailable
from mechstat.core.hooks import has_global_hooks, has_own_hooks
from mechstat.subject.edits import Edit, Edits
from mechstat.subject.shape import Shape
from mechstat.subject.sites import HEAD_INPUTS, Site


class _Step(NamedTuple):
    site: Site
    edit: Edit
    before_users_hooks: bool = False


class HookPointRunner(Runner):
    """Args:
    skip_avoids_resid_mid: A bridge's `hook_resid_mid` is the input of the MLP's norm, which the skip connection goes
        round. A change there must then be sent down that connection too.
    """

    module: Any

    def __init__(self, model: Any, shape: Shape, skip_avoids_resid_mid: bool = False) -> None:
        self.module, self.n_layers, self._shape = model, shape.n_layers, shape
        self._skip_avoids_resid_mid = skip_avoids_resid_mid

    def has_hooks(self) -> bool:
        points = (module for module in all_modules(self.module) if isinstance(module, HookPoint))
        return has_global_hooks() or any(map(has_own_hooks, points)) or bool(watched_by_user(self.module))

    def must_finish(self) -> bool:
        """The readout goes through the final norm's hook points by itself."""
        unembedding = set(self.module.unembed.modules())
        watched = watched_by_user(self.module)
        return has_global_hooks() or any(not isinstance(part, HookPoint) or part in unembedding for part in watched)

    def as_built(self) -> AbstractContextManager[object]:
        return without_hooks(self.module)

    def _call(self, inputs: Inputs, edits: Edits) -> Tensor:
        assert isinstance(inputs, Tensor)
        model = self.module
        points: dict[str, HookPoint] = model.hook_dict
        with ExitStack() as stack, evaluating(model):
            if any(site.kind == "mlp_in" for site in edits):
                stack.enter_context(with_mlp_inputs(model))
            for step in self._steps(edits):
                if str(step.site) not in points:
                    raise Unavailable(f"This model has no hook {step.site}.")
                edit = partial(self._with_shape_checked, step, inputs.shape)
                stack.enter_context(attached(points[str(step.site)], edit, step.before_users_hooks))
            output: Tensor = model(inputs.to(model.W_E.device))
        return output

    def _steps(self, edits: Edits) -> Iterator[_Step]:
        for site, edit in sorted(edits.items()):
            if site.kind in HEAD_INPUTS:
                reader = HeadInput(self.module, site, edit)
                yield _Step(Site("resid_pre", site.layer), reader.record)
                yield _Step(reader.site, reader.apply, before_users_hooks=True)
            elif site.kind == "resid_mid" and self._skip_avoids_resid_mid:
                skip = _Skip(edit)
                yield _Step(site, skip.leave)
                yield _Step(Site("resid_post", site.layer), skip.rejoin, before_users_hooks=True)
            else:
                yield _Step(site, edit)

    def _with_shape_checked(self, step: _Step, of_inputs: tuple[int, ...], activation: Tensor) -> Tensor:
        site, expected = step.site, self._shape.activation_shape(step.site, *of_inputs)
        if list(activation.shape) != expected:
            shared = " Its heads may share keys and values." if site.kind in ("k", "v") else ""
            raise Unavailable(
                f"This model's {site} has shape {list(activation.shape)}, where mechstat needs {expected}.{shared}"
            )
        return step.edit(activation)


class _Skip:
    """Carries an edit's change from the middle of a block to its end."""

    def __init__(self, edit: Edit) -> None:
        self.edit = edit
        self.change: Tensor | None = None

    def leave(self, resid_mid: Tensor) -> Tensor:
        edited = self.edit(resid_mid)
        self.change = None if edited is resid_mid else edited - resid_mid
        return edited

    def rejoin(self, resid_post: Tensor) -> Tensor:
        return resid_post if self.change is None else resid_post + self.change
