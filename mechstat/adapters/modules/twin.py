"""A module's blocks run as ours, on views of their weights, which gives them every site and short cut.

The module still makes the embedding, so its inputs may be anything.
"""

from collections.abc import Iterable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechstat.adapters.hooked.calling import Inputs
from mechstat.adapters.hooked.readout import NoReadout, Readout
from mechstat.adapters.hooked.runner import Runner
from mechstat.adapters.hooked.trials import Trials, agree, same_stream, stream_error
from mechstat.adapters.modules.translations import Translation, translations
from mechstat.adapters.temporary import turn
from mechstat.core.errors import MechstatError, Unavailable
from mechstat.core.forms import Vectors
from mechstat.core.outputs import Categorical, Prediction, Real
from mechstat.subject.edits import Edits, capture
from mechstat.subject.layout import Rows
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import EMBEDDING, Site, Stream
from mechstat.subject.weights import Weights
from mechstat.transformer.backend import NetworkBackend, NetworkWeights
from mechstat.transformer.borrowed import StateDict, prefixed
from mechstat.transformer.config import Architecture
from mechstat.transformer.embeddings import Prompt, Table
from mechstat.transformer.layers import LayerNorm, NoNorm
from mechstat.transformer.network import Network
from mechstat.transformer.watched import stock

_DIFFERENT = (
    "Its blocks compute something else than their names suggest, as under a mask other than the causal one, another "
    "scale of attention than 1 / sqrt(d_head), another activation than ReLU, GELU or SiLU, or a rotary table that was "
    "once in half precision. Name their submodules in sites=. An nn.MultiheadAttention has none for its heads, so "
    "there use site='attn_out'."
)


class Twin(NetworkBackend):
    """`embedded` are the embeddings of the tokens that stand for the task's, if the module has such a table."""

    route = "twin"

    def __init__(self, network: Network, runner: Runner, embedded: Table | None) -> None:
        super().__init__(network)
        self._runner, self._table = runner, embedded

    @property
    def parameter(self) -> Tensor:
        return next(self._runner.module.parameters())

    @property
    def weights(self) -> Weights:
        return _TwinWeights(self.network, self._table)

    def run(self, inputs: Inputs, rows: Rows, edits: Edits, trim: bool) -> Prediction:  # type: ignore[override]
        return super().run(self._embedded(inputs), rows, edits, trim)

    def reruns(self, inputs: Inputs, rows: Rows, sites: Iterable[Site], trim: bool) -> Reruns:  # type: ignore[override]
        return NetworkBackend(self.network).reruns(self._embedded(inputs), rows, sites, trim)

    @torch.no_grad()
    def _embedded(self, inputs: Inputs) -> Prompt:
        with turn(self._runner.module):
            return Prompt(self._runner.stream(inputs, EMBEDDING, {}).contiguous())


@torch.no_grad()
def twin_of(blocks: list[nn.Module], trials: Trials, readout: Readout | NoReadout, symbols: list[int] | None) -> Twin:
    """Raises `Unavailable`, with the reason, unless the twin gives the module's last stream and its predictions."""
    runner, probe = trials.runner, trials.probe
    if runner.has_hooks():
        raise Unavailable("It can once the hooks on the model are removed.")
    if isinstance(readout, NoReadout):
        raise Unavailable(f"{readout.reason} Without that, its blocks can't be run as mechstat's own.")
    if _is_given_padding(blocks[0], trials):
        raise Unavailable("It can if the blocks are given no src_key_padding_mask.")
    theirs = runner.stream(probe, runner.last, {})
    errors = {}
    for twin in _candidates(blocks, trials, readout, theirs, symbols):
        prediction, ours = capture(lambda edits: twin.run(probe, trials.rows, edits, False), [runner.last], False)  # noqa: B023
        if agree(prediction, trials.prediction) and same_stream(ours[runner.last], theirs):
            errors[twin] = stream_error(ours[runner.last], theirs)
    if not errors:
        raise Unavailable(_DIFFERENT)
    return min(errors, key=errors.__getitem__)


def _is_given_padding(block: nn.Module, trials: Trials) -> bool:
    """Such a mask may hide nothing in the probe, and something in other episodes."""
    masks = []
    with block.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs.get("src_key_padding_mask")), with_kwargs=True
    ):
        trials.predict({})
    return any(mask is not None for mask in masks)


def _candidates(
    blocks: list[nn.Module], trials: Trials, readout: Readout, stream: Stream, symbols: list[int] | None
) -> Iterator[Twin]:
    try:
        for each in translations(trials.runner.module, blocks, trials.is_causal()):
            embedded = each.table[symbols].detach() if each.table is not None and symbols else None
            yield Twin(_network(each, readout, stream), trials.runner, embedded)
    except MechstatError as error:
        raise Unavailable(f"Its blocks can't be run as mechstat's own: {error}") from error
    except (KeyError, RuntimeError) as error:
        raise Unavailable(_DIFFERENT) from error


def _network(translation: Translation, readout: Readout, stream: Stream) -> Network:
    width = len(readout.b_U)
    with torch.device("meta"):
        network = _TwinNetwork(translation.architecture, Vectors(1, 1), Real() if width == 1 else Categorical(width))
    network.embed = _GivenEmbedding(stream)  # type: ignore[assignment]
    weights = translation.weights | _fit_ending(network, readout, stream)
    network.requires_grad_(False).load_state_dict(weights, assign=True)
    return network


def _fit_ending(network: Network, readout: Readout, stream: Stream) -> StateDict:
    """Give the network the module's readout, and return the weights that it then needs."""
    network.ln_final, affine = NoNorm(), {"unembed.W_U": readout.W_U, "unembed.b_U": readout.b_U}
    if readout.cap is None:
        if not readout.layers:
            return affine
        for norm in _as_our_norms(readout.layers[0], network.architecture):
            if agree(norm(stream), readout.features(stream), tolerance=1e-5):
                network.ln_final = norm
                return affine | prefixed("ln_final.", norm.state_dict())
    network.unembed = _OwnHead(readout)  # type: ignore[assignment]
    return {}


def _as_our_norms(module: nn.Module, architecture: Architecture) -> Iterator[LayerNorm]:
    """A module with a gain may be a LayerNorm or an RMSNorm."""
    gain, shift = getattr(module, "weight", None), getattr(module, "bias", None)
    if not (isinstance(gain, Tensor) and gain.shape == (architecture.d_model,)):
        return
    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or 1e-5
    shift = torch.zeros_like(gain) if shift is None else shift
    for kind, weights in (("LN", {"w": gain.detach(), "b": shift.detach()}), ("RMS", {"w": gain.detach()})):
        norm = LayerNorm(architecture.model_copy(update={"normalization_type": kind, "eps": eps}))
        norm.requires_grad_(False).load_state_dict(weights, assign=True)
        yield norm


@stock
class _TwinNetwork(Network):
    pass


@stock
class _GivenEmbedding(nn.Module):
    """The prompt's features are the stream itself."""

    def __init__(self, like: Stream) -> None:
        super().__init__()
        self._identity = torch.eye(like.shape[-1]).to(like)

    def forward(self, prompt: Prompt) -> Stream:
        return prompt.features

    def table(self) -> Table:
        return self._identity


@stock
class _OwnHead(nn.Module):
    """A readout that is more than a norm and an affine map. Short cuts need only that it is position-wise."""

    def __init__(self, readout: Readout) -> None:
        super().__init__()
        self._readout = readout

    def forward(self, resid: Stream) -> Prediction:
        return self._readout(resid)


class _TwinWeights(NetworkWeights):
    def __init__(self, network: Network, symbols: Table | None) -> None:
        super().__init__(network)
        self._symbols = symbols

    def unembedding(self) -> tuple[Float[Tensor, "d_model out"], Float[Tensor, " out"]]:
        if isinstance(self.network.unembed, _OwnHead):
            raise Unavailable(
                "This analysis needs a model that ends in at most a norm and a linear layer, and this one's "
                "head does more. Use path_patch for direct effects."
            )
        return super().unembedding()

    def input_directions(self) -> tuple[list[str], Table]:
        if self._symbols is None:
            raise Unavailable(
                "This analysis reads the embedding's weights, which mechstat knows only as a token table called "
                "wte, or in Hugging Face's families. The module's own code makes this one's embedding."
            )
        return [f"token {symbol}" for symbol in range(len(self._symbols))], self._symbols

    def label_directions(self) -> Float[Tensor, "label d_model"]:
        return self.input_directions()[1]
