"""Our network as a backend for the analyses."""

from collections.abc import Iterable

from jaxtyping import Float
from torch import Tensor, nn

from mechstat.core.errors import Unavailable
from mechstat.core.hooks import has_own_hooks, is_hooked
from mechstat.core.outputs import Prediction
from mechstat.subject.backend import Backend
from mechstat.subject.edits import Edits
from mechstat.subject.layout import Rows
from mechstat.subject.parts import Parts
from mechstat.subject.reruns import Reruns
from mechstat.subject.shape import Shape
from mechstat.subject.sites import EMBEDDING, Site, Stream
from mechstat.subject.weights import Norm, ScoreRule, Vector, Weights
from mechstat.transformer.embeddings import Inputs, Table
from mechstat.transformer.layers import LayerNorm
from mechstat.transformer.network import Network, misfits, replaced_modules
from mechstat.transformer.shortcuts.parts import NetworkParts
from mechstat.transformer.shortcuts.passes import Pass, fused_read_out
from mechstat.transformer.shortcuts.reruns import IncrementalReruns
from mechstat.transformer.watched import has_own_forward, is_watched


class NetworkBackend(Backend):
    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def shape(self) -> Shape:
        architecture = self.network.architecture
        return Shape(
            n_layers=len(self.network.blocks),
            n_heads=architecture.n_heads,
            d_model=architecture.d_model,
            d_head=architecture.head_width,
            d_mlp=architecture.mlp_width,
            d_out=self.network.output.width,
            causal=architecture.attention_dir == "causal",
            has_mlps=not architecture.attn_only,
            parallel=architecture.parallel,
            windows=self._windows(),
        )

    @property
    def parameter(self) -> Tensor:
        return next(self.network.parameters())

    @property
    def weights(self) -> Weights:
        return NetworkWeights(self.network)

    def run(self, inputs: Inputs, rows: Rows, edits: Edits, trim: bool) -> Prediction:
        self.shape.check_sites(edits)
        forward = Pass(self.network, inputs.shape[1], rows, edits, trim)
        return forward.watched(inputs) if self._is_watched() else forward.fused(inputs)

    def reruns(self, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:
        if self._is_watched():
            return super().reruns(inputs, rows, sites, trim)
        return IncrementalReruns(self.network, self.shape, inputs, rows, sites, trim)

    def parts(self) -> Parts | None:
        return None if self._is_watched() else NetworkParts(self.network)

    def read_out(self, resid: Stream) -> Prediction:
        network = self.network
        if has_own_hooks(network) or has_own_forward(network):
            raise Unavailable(
                "The model itself has a hook or its own forward, which a reading of its stream would miss. "
                "Attach the change to one of its parts."
            )
        if is_watched(network.ln_final):
            return network.unembed(network.ln_final(resid))
        return fused_read_out(network, resid)

    def has_hooks(self) -> bool:
        return is_hooked(self.network)

    def may_overwrite_activations(self) -> bool:
        return self._is_watched()

    def replaced_modules(self) -> list[str]:
        return [name or "the model itself" for name in replaced_modules(self.network)]

    def _windows(self) -> tuple[int | None, ...]:
        """A part that the user has put in may have none to tell."""
        return tuple(getattr(getattr(block, "attn", None), "window", None) for block in self.network.blocks)

    def _is_watched(self) -> bool:
        return is_watched(self.network) or bool(misfits(self.network))


class NetworkWeights(Weights):
    def __init__(self, network: Network) -> None:
        self.network = network

    def of_heads(self, name: str) -> Float[Tensor, "layer head d_in d_out"]:
        self._require_stock(*(f"blocks.{layer}.attn" for layer in range(len(self.network.blocks))))
        return getattr(self.network, name).detach()

    def score_rule(self) -> ScoreRule:
        heads = [block.attn for block in self.network.blocks]
        return ScoreRule([attn.attn_scale for attn in heads], heads[0].cap, is_rotary=heads[0].rotary is not None)

    def attention_bias(self, layer: int) -> Vector:
        return self.network.blocks[layer].attn.b_O.detach()

    def norm_after(self, site: Site) -> Norm | None:
        if site == EMBEDDING or not self.network.blocks[site.layer].post_norm:
            return None
        return self._norm(f"blocks.{site.layer}.{'ln1' if site.kind == 'z' else 'ln2'}")

    def final_norm(self) -> Norm | None:
        return self._norm("ln_final")

    def unembedding(self) -> tuple[Float[Tensor, "d_model out"], Float[Tensor, " out"]]:
        self._require_stock("unembed")
        return self.network.W_U.detach(), self.network.b_U.detach()

    def output_cap(self) -> float | None:
        return self.network.architecture.output_logits_soft_cap

    def input_directions(self) -> tuple[list[str], Table]:
        self._require_stock("embed")
        return self.network.encoding.feature_names(), self.network.embed.table().detach()

    def label_directions(self) -> Float[Tensor, "label d_model"]:
        return self.network.encoding.label_directions(self.input_directions()[1])

    def _norm(self, name: str) -> Norm | None:
        module = self.network.get_submodule(name)
        if type(module) is nn.Identity:
            return None
        if type(module) is nn.LayerNorm:
            return Norm(module, module.eps, module.weight, module.bias)
        self._require_stock(name)
        return Norm(module, module.eps, module.w, module.b, module.centres) if isinstance(module, LayerNorm) else None

    def _require_stock(self, *names: str) -> None:
        """Of each module and those that hold it, since a replacement may use the weights in any way."""
        paths = {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
        for path in sorted(paths):
            if has_own_forward(self.network.get_submodule(path)):
                raise Unavailable(
                    f"This analysis reads the weights of {path}, which has been replaced or overridden. "
                    "Patching and ablation still work."
                )
