import sys

import pytest
import torch
from training.tiny_runs import tiny, train, trainer_for

from mechstat import MechstatError
from mechstat.core.processor import flushing_denormals
from mechstat.training.optim.muon import _iterate, orthogonalise
from mechstat.training.optim.schedule import schedule
from mechstat.training.recipe import Training

QK = ["W_Q", "W_K", "b_Q", "b_K"]
ATTENTION = [*QK, "W_V", "b_V", "W_O", "b_O"]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(("frozen", "leaves"), [(QK, QK), (["attn"], ATTENTION), ("pos_embed", ["W_pos"])])
def test_frozen_weights_keep_their_bits_and_the_others_move(tmp_path, optimizer, frozen, leaves):
    # Weight decay would move a weight that was merely given no gradient.
    recipe = tiny(training={"optimizer": optimizer, "frozen": frozen, "weight_decay": 0.1})
    start, end = trainer_for(recipe).model.state_dict(), train(recipe, tmp_path).state_dict()
    # b_K adds the same to every score, so only rounding moves it.
    free_b_K = set() if "b_K" in leaves else {name for name in start if name.endswith("b_K")}
    still = {name for name in start if torch.equal(start[name], end[name])}
    assert still - free_b_K == {name for name in start if name.rpartition(".")[2] in leaves}


@pytest.mark.parametrize(
    ("frozen", "message"),
    [(["pos_embd"], "Did you mean 'pos_embed'"), (["embed", "pos_embed", "blocks", "ln_final", "unembed"], "nothing")],
)
def test_freezing_no_weight_or_every_weight_is_refused(frozen, message):
    with pytest.raises(MechstatError, match=message):
        trainer_for(tiny(training={"frozen": frozen}))


@pytest.mark.parametrize(("steps", "warmup"), [(50, 0.3), (37, 0.3), (200, 0.02), (20, 0.9)])
def test_one_cycle_is_torchs(steps, warmup):
    optimiser = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-4, total_steps=steps, pct_start=warmup)
    training = Training(steps=steps, lr=3e-4, schedule="one-cycle", warmup=warmup)
    for step in range(steps):
        group = optimiser.param_groups[0]
        assert schedule(training, step) == pytest.approx((group["lr"], group["betas"][0]), rel=1e-9, abs=0)
        optimiser.step()
        theirs.step()


def test_the_trapezoid_rises_holds_and_falls():
    training = Training(steps=10, lr=1.0, warmup=0.2, cooldown=0.4, betas=(0.8, 0.9))
    rates, betas = zip(*(schedule(training, step) for step in range(10)), strict=True)
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
    assert set(betas) == {0.8}


def set_gradients(weights, generator):
    for weight in weights:
        weight.grad = torch.randn(weight.shape, generator=generator)


def test_adamw_steps_are_torchs_with_clipping_and_one_cycle():
    settings = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.9, 0.999)}
    trainer = trainer_for(tiny(training={"schedule": "one-cycle", "warmup": 0.5, **settings}))
    ours = list(trainer.model.parameters())
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    optimiser = torch.optim.AdamW(theirs, **settings)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, total_steps=6, pct_start=0.5)
    for step in range(6):
        for weights in (ours, theirs):
            set_gradients(weights, torch.Generator().manual_seed(step))
            weights[0].grad *= 10**step  # or Adam would hide whether anything was clipped
        trainer.optimisers.step(step)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        optimiser.step()
        scheduler.step()
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8), (1, 5)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    matrices[1] *= 1000
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    result = orthogonalise(list(matrices))
    assert 0 < (orthogonalise(list(matrices), bf16=True) - result).norm() < 0.05 * result.norm()
    values = (u.mT @ result @ vh.mT).diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(result, u * values[:, None] @ vh)
    assert values.min() > 0.65 and values.max() < 1.25


@pytest.mark.parametrize("rank", [3, 32])
def test_iterating_on_the_gram_matrix_in_float32_equals_the_plain_iteration_in_float64(rank):
    generator = torch.Generator().manual_seed(0)
    spectrum = torch.logspace(0, -5, rank)
    x = (torch.randn(32, rank, generator=generator) * spectrum) @ torch.randn(rank, 128, generator=generator)
    expected = _iterate((x / x.norm()).double()[None])
    assert (orthogonalise([x]) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' threads keep their own setting")
def test_denormals_are_flushed_on_every_thread_and_only_while_training():
    def denormals():
        return int((torch.full((2**20,), 1e-30) * 1e-10).view(torch.int32).count_nonzero())

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        before = denormals()
        with flushing_denormals():
            during = denormals()
        assert (before, during, denormals()) == (2**20, 0, 2**20)
    finally:
        torch.set_num_threads(threads)
        with flushing_denormals():  # lets the second thread go, which a later fork must not find
            pass


def test_a_zero_gradient_gives_a_zero_update():
    assert not orthogonalise([torch.zeros(3, 4)]).any()


def plain_matrices(block, part):
    """The block's matrices as torch.nn.TransformerEncoderLayer holds them."""
    attn, mlp = block.attn, block.mlp
    qkv = torch.cat([part(weight).mT.flatten(0, 1) for weight in (attn.W_Q, attn.W_K, attn.W_V)])
    matrices = [qkv, part(attn.W_O).flatten(0, 1).T, part(mlp.W_in).T, part(mlp.W_out).T]
    return [matrix.detach().clone(memory_format=torch.contiguous_format) for matrix in matrices]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_on_per_head_weights_is_torchs_on_the_fused_matrices():
    settings = {"lr": 0.02, "weight_decay": 0.5, "momentum": 0.8}
    trainer = trainer_for(tiny(training={"optimizer": "muon", "clip": 0, "warmup": 0, "cooldown": 0, **settings}))

    def matrices(part):
        return [matrix for block in trainer.model.blocks for matrix in plain_matrices(block, part)]

    start, theirs = matrices(lambda w: w), matrices(lambda w: w)
    optimiser = torch.optim.Muon(theirs, adjust_lr_fn="match_rms_adamw", **settings)
    for step in range(4):
        set_gradients(trainer.model.parameters(), torch.Generator().manual_seed(step))
        for matrix, gradient in zip(theirs, matrices(lambda w: w.grad), strict=True):
            matrix.grad = gradient
        trainer.optimisers.step(step)
        optimiser.step()
    for before, ours, expected in zip(start, matrices(lambda w: w), theirs, strict=True):
        assert (ours - expected).norm() < 0.05 * (expected - before).norm()  # torch iterates in bfloat16
