"""TransformerLens's own tools, run on our model, give the right answer or refuse."""

import pytest
import torch
from interop.kit import MARKOV, close, only_version_4, tiny, tokens, values
from transformer_lens import patching
from transformer_lens.tools import analysis as tools

import mechstat
from mechstat import Component, MechstatError

pytestmark = pytest.mark.compat


def recovered(base, source, queries, centre):
    """mechstat's metric, written as a TransformerLens user would."""
    change = centre((source - base)[:, queries]).detach()
    return lambda logits: ((logits - base.detach())[:, queries] * change).sum() / change.square().sum()


class Pair:
    """Base and source episodes, with what TransformerLens's tools need of them."""

    def __init__(self, task, n=4, **fields):
        self.model, self.task = tiny(task, **fields), task
        self.episodes, self.others = task.sample(n, seed=0), task.sample(n, seed=1)
        self.base, self.source = self.model.to_tokens(self.episodes), self.model.to_tokens(self.others)
        (base, self.base_cache), (source, self.source_cache) = map(self.model.run_with_cache, (self.base, self.source))
        self.metric = recovered(base, source, self.model.layout(self.episodes).queries, task.output.centre)

    def ours(self, analysis, *args, **kwargs):
        result = analysis(self.model, self.task, self.others, *args, episodes=self.episodes, **kwargs)
        return values(result, "recovered")


@pytest.mark.parametrize("placement", ["pre", "post"])
@torch.no_grad()
def test_activation_patching_covers_every_position_and_agrees_with_ours(placement):
    pair = Pair(mechstat.tasks.MeanShift(), norm_placement=placement, attention_dir="bidirectional")
    arguments = pair.model, pair.base, pair.source_cache, pair.metric
    by_position = patching.get_act_patch_resid_pre(*arguments)
    assert by_position.shape == (2, 33)
    assert by_position[:, -1].abs().min() > 0.01
    close(by_position.flatten(), pair.ours(mechstat.patch, "resid_pre"))
    close(patching.get_act_patch_attn_head_out_all_pos(*arguments).flatten(), pair.ours(mechstat.patch, "head"))


@pytest.mark.parametrize("fields", [{}, {"attn_only": True}, {"normalization_type": None}], ids=str)
def test_decompositions_sum_to_the_stream(fields):
    _, cache = tiny(**fields).run_with_cache(tokens())
    close(cache.decompose_resid().sum(0), cache["resid_post", -1])
    close(cache.stack_head_results(incl_remainder=True).sum(0), cache["resid_post", -1])
    for expand in (True, False):
        close(cache.get_full_resid_decomposition(expand_neurons=expand).sum(0), cache["resid_post", -1])
        close(cache.get_full_resid_decomposition(1, expand_neurons=expand).sum(0), cache["resid_pre", 1])
    if "attn_only" not in fields:
        close(cache.get_full_resid_decomposition(1, mlp_input=True).sum(0), cache["resid_mid", 1])


@pytest.mark.parametrize("norm", ["LN", "LNPre", None])
def test_logit_attribution_honours_the_final_norms_gain(norm):
    model, answers = tiny(normalization_type=norm), torch.tensor([0, 1, 2, 1])
    logits, cache = model.run_with_cache(tokens())
    constant = model.b_U + (model.ln_final.b @ model.W_U if norm == "LN" else 0)
    expected = (logits[:, -1] - constant)[range(4), answers]
    close(cache.logit_attrs(cache.decompose_resid(pos_slice=-1), answers, pos_slice=-1).sum(0), expected)
    close(tools.direct_logit_attribution(model, tokens(), answers).attribution.sum(0), expected)


@pytest.mark.parametrize(
    ("use", "ours"),
    [
        (lambda cache: cache.decompose_resid(), "direct_attribution"),
        (lambda cache: cache.get_full_resid_decomposition(), "direct_attribution"),
        (lambda cache: cache.stack_head_results(), "direct_attribution"),
        (lambda cache: cache.stack_neuron_results(2), "direct_attribution"),
        (lambda cache: cache.logit_attrs(cache.accumulated_resid(), 0), "direct_attribution"),
        (lambda cache: cache.apply_slice_to_batch_dim((0, 2)).decompose_resid(), "direct_attribution"),
        (lambda cache: cache.to("cpu").decompose_resid(), "direct_attribution"),
        (lambda cache: tools.direct_logit_attribution(cache.model, tokens(), 0), "direct_attribution"),
        (lambda cache: tools.direct_logit_attribution(cache.model, tokens(), 0, unit="layer"), "direct_attribution"),
        (lambda cache: cache.apply_ln_to_stack(cache.accumulated_resid()), "logit_lens"),
        (lambda cache: cache.accumulated_resid(apply_ln=True), "logit_lens"),
        pytest.param(lambda cache: cache.logit_lens(), "logit_lens", marks=only_version_4),
        pytest.param(lambda cache: tools.logit_lens(cache.model, tokens()), "logit_lens", marks=only_version_4),
    ],
)
def test_under_post_norm_the_cache_refuses_to_take_the_stream_for_a_sum(use, ours):
    _, cache = tiny(norm_placement="post").run_with_cache(tokens())
    with pytest.raises(MechstatError, match=rf"post-LayerNorm.*mechstat\.{ours}"):
        use(cache)


def test_under_post_norm_the_last_accumulated_stream_gives_the_output():
    model = tiny(norm_placement="post")
    logits, cache = model.run_with_cache(tokens())
    close(cache.accumulated_resid(incl_mid=True)[-1] @ model.W_U + model.b_U, logits)


@only_version_4
def test_the_stock_logit_lens_ends_at_the_output():
    model = tiny()
    close(tools.logit_lens(model, tokens()).values[-1], model(tokens())[:, -1])


def direct_path(pair, head=0):
    arguments = pair.model, pair.base, pair.source_cache, pair.base_cache, pair.metric
    return tools.get_act_patch_direct_path(*arguments, src_layer=0, src_head=head, component="v", verbose=False)


@only_version_4
def test_direct_path_patching_agrees_with_ours():
    pair = Pair(MARKOV)
    ours = [pair.ours(mechstat.path_patch, "head", Component("v", 1, head)) for head in range(2)]
    close(torch.stack([direct_path(pair, head)[1] for head in range(2)], 1), ours)


@pytest.mark.filterwarnings("ignore:get_act_patch_direct_path is most accurate")
def test_under_post_norm_direct_path_patching_is_refused():
    pair = Pair(MARKOV, norm_placement="post")
    with pytest.raises(MechstatError, match=r"direct path patching.*mechstat\.path_patch"):
        direct_path(pair)
    assert not pair.model.has_hooks()


def head_totals(scores):
    heads = [(layer, head) for layer in range(2) for head in range(2)]
    return [sum(score for node, score in scores.items() if (node.layer, node.head) == at) for at in heads]


@pytest.mark.parametrize(
    ("placement", "granularity"), [("pre", "node"), ("post", "node"), pytest.param("pre", "edge", marks=only_version_4)]
)
def test_attribution_patching_agrees_with_ours(placement, granularity):
    pair, config = Pair(MARKOV, n=1, norm_placement=placement), tools.EdgeAttributionConfig(granularity=granularity)
    theirs = tools.attribution_patch(pair.model, pair.source, pair.base, pair.metric, config)
    close(head_totals(theirs.node_scores), pair.ours(mechstat.attribution_patch, n_exact=0))


@only_version_4
def test_under_post_norm_edge_attribution_and_faithfulness_are_refused():
    pair = Pair(MARKOV, n=1, norm_placement="post")
    arguments = pair.model, pair.source, pair.base, pair.metric
    with pytest.raises(MechstatError, match=r"edge attribution.*mechstat\.path_patch"):
        tools.attribution_patch(*arguments, tools.EdgeAttributionConfig(granularity="edge"))
    with pytest.raises(MechstatError, match=r"mechstat\.path_patch"):
        tools.faithfulness(*arguments, circuit=[])
    assert not pair.model.cfg.use_split_qkv_input


def test_head_affinity_reads_our_weights():
    model = tiny()
    scores = tools.attention_head_subspace_affinity(model, target_role="K").scores
    writes, reads = (torch.linalg.qr(weights).Q for weights in (model.W_O[0, 1].T, model.W_K[1, 0]))
    close(scores[0, 1, 1, 0], (writes.T @ reads).square().sum())
    assert tiny(attn_only=True).blocks_with("mlp") == []


def test_every_block_declares_one_residual_stream():
    assert [block.hook_out_is_single_residual_stream for block in tiny().blocks] == [True, True]


def test_the_config_follows_the_weights_precision():
    assert tiny().double().cfg.dtype == torch.float64
