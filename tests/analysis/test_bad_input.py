import math

import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat import Component, MechstatError, tasks

TASK = TASKS["mean-shift"]


def with_nan():
    episodes = TASK.sample(4)
    episodes.inputs["context_x"][2, 1, 0] = math.nan
    return episodes


CASES = {
    "output is Binary": lambda m: mechstat.evaluate(m, TASKS["markov"]),
    "dim=4": lambda m: mechstat.evaluate(m, TASK.replace(dim=4)),
    "7 positions but MeanShift with n_context=9 needs 10. Use n_context<=6": lambda m: mechstat.evaluate(
        m, TASK.replace(n_context=9)
    ),
    "'context_x' holds NaN": lambda m: mechstat.logit_lens(m, TASK, episodes=with_nan()),
    "NaN or infinite": lambda m: m.predict(with_nan()),
    "at least 1, not 0": lambda m: mechstat.compare(m, TASK, n=0),
    "zero episodes": lambda m: mechstat.compare(m, TASK, episodes=TASK.sample(3)[:0]),
    "past the limit": lambda m: mechstat.compare(m, TASK, n=10**12),
    "n or episodes": lambda m: mechstat.compare(m, TASK, n=5, episodes=TASK.sample(3)),
    "Did you mean 'flip_labels'": lambda m: mechstat.patch(m, TASK, "flip_label"),
    "Did you mean 'resid_pre'": lambda m: mechstat.patch(m, TASK, "flip_labels", "residpre"),
    "Did you mean 'centroid'": lambda m: mechstat.probe(m, TASK, "centriod"),
    "Did you mean 'kernel'": lambda m: mechstat.compare(m, TASK, "kernal"),
    "Did you mean 'resample'": lambda m: mechstat.ablate(m, TASK, "resampled"),
    "Did you mean 'oracle'": lambda m: mechstat.logit_lens(m, TASK, "orcale"),
    "Did you mean 'query'": lambda m: mechstat.patch(m, TASK, "flip_labels", positions="querry"),
    "no layer 2": lambda m: mechstat.ablate(m, TASK, together=[Component("head", 2)]),
    "no heads to choose": lambda m: mechstat.ablate(m, TASK, together=[Component("mlp_out", 0, 1)]),
    "No such sender": lambda m: mechstat.path_patch(m, TASK, "flip_labels", receiver=Component("q", 0, 0)),
    "doesn't pick": lambda m: mechstat.evaluate(m, TASK, queries=3),
    "one number per episode": lambda m: mechstat.evaluate(m, TASK, by="mu"),
    "not its class": lambda m: mechstat.evaluate(m, tasks.MeanShift),
    "A task is needed": lambda m: mechstat.evaluate(TASK.bayes, None),
    "mechstat.load or mechstat.wrap": lambda m: mechstat.evaluate(torch.nn.Linear(1, 1), TASK),
    "returned shape": lambda m: mechstat.compare(m, TASK, {"flat": lambda e: torch.zeros(len(e))}),
    "5 counterfactuals for 3": lambda m: mechstat.patch(m, TASK, TASK.sample(5), episodes=TASK.sample(3)),
    "dim=True: it needs a number": lambda m: tasks.MeanShift(dim=True),
    "Lower the order": lambda m: tasks.Markov(orders=(1, 40)),
}


@pytest.mark.parametrize("message", CASES)
def test_one_clear_error(message):
    with pytest.raises(MechstatError, match=message):
        CASES[message](small_model(TASK))


def test_a_model_that_outputs_nan_is_not_quietly_averaged():
    model = small_model(TASK)
    model.add_hook("blocks.0.hook_mlp_out", lambda x, hook: x.where(x < 2, math.nan))
    with pytest.raises(MechstatError, match="output holds NaN"):
        mechstat.evaluate(model, TASK, n=256)


def test_autocast_is_refused():
    with torch.autocast("cpu"), pytest.raises(MechstatError, match="less than float32 precision"):
        mechstat.patch(small_model(TASK), TASK, "flip_labels", n=4)


def test_no_hook_stays_attached_after_an_exception():
    model, calls = small_model(TASK), []

    def fail_in_a_patched_run(activation, hook):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.hook_mlp_out", fail_in_a_patched_run)
    with pytest.raises(KeyboardInterrupt):
        mechstat.patch(model, TASK, "flip_labels", n=4)
    assert sum(len(module._forward_hooks) for module in model.modules()) == 1


def test_a_patch_that_never_fires_is_an_error():
    model = small_model(TASK)
    model.blocks[0].attn.forward = lambda q, k, v, per_head: torch.zeros_like(q)
    with pytest.raises(MechstatError, match="never fired"):
        mechstat.patch(model, TASK, "flip_labels", n=4)
