"""What a user's task unlocks, and the mistakes that check_task catches."""

import numpy as np
import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat import MechstatError


class Bare(mechstat.Task):
    """Tosses of a coin whose bias is uniform."""

    length: int = 6
    output = mechstat.Categorical(2)

    @property
    def form(self):
        return mechstat.Tokens(2, self.length)

    def draw(self, n, rng):
        bias = rng.random(n)
        tosses = (rng.random((n, self.length + 1)) < bias[:, None]).astype(int)
        return mechstat.Episodes({"tokens": tosses[:, :-1]}, tosses[:, 1:], {"bias": bias})


def add(pseudocount, episodes):
    return (torch.nn.functional.one_hot(episodes.inputs["tokens"], 2).cumsum(1) + pseudocount).log()


class Coin(Bare):
    def oracle(self, episodes):
        bias = episodes.latents["bias"][:, None].expand(-1, self.length)
        return torch.stack([1 - bias, bias], -1).log()

    def bayes(self, episodes):
        return add(1, episodes)

    def estimators(self):
        return {"add_one": lambda episodes: add(1, episodes)}


def faulty(**methods):
    return type("Faulty", (Coin,), methods)()


def leaking(self, n, rng):
    episodes = Bare.draw(self, n, rng)
    return episodes.replace(targets=episodes.inputs["tokens"])


FAULTS = {
    "returned shape": faulty(bayes=lambda self, episodes: add(1, episodes)[..., 1]),
    "has shape": faulty(statistics=lambda self: {"bias": lambda episodes: torch.zeros(3)}),
    "same seed gave different": faulty(draw=lambda self, n, rng: Bare.draw(self, n, np.random.default_rng())),
    "Different seeds gave the same": faulty(draw=lambda self, n, rng: Bare.draw(self, n, np.random.default_rng(0))),
    "has leaked": faulty(draw=leaking),
    "reads the targets": faulty(bayes=lambda self, episodes: add(1, episodes.replace(tokens=episodes.targets))),
    "reads the latents": faulty(bayes=Coin.oracle),
    "looks ahead": faulty(bayes=lambda self, episodes: add(1, episodes).roll(-1, 1)),
    "overconfident": faulty(bayes=lambda self, episodes: add(0.5, episodes)),
    "underconfident": faulty(bayes=lambda self, episodes: add(2, episodes)),
    # Calibrated, but it forgets every toss except the first.
    "beaten by add_one": faulty(bayes=lambda self, episodes: add(1, episodes)[:, :1].expand(-1, self.length, -1)),
}


@pytest.mark.parametrize("message", FAULTS)
def test_check_task_names_the_fault(message):
    with pytest.raises(MechstatError, match=message):
        mechstat.check_task(FAULTS[message])


@pytest.mark.parametrize("task", [Coin(), *TASKS.values()], ids=lambda task: type(task).__name__)
def test_a_sound_task_passes(task):
    assert "Bayes is calibrated" in mechstat.check_task(task, n=2048)


def test_a_sampler_alone_is_enough_to_train_evaluate_ablate_and_use_the_lens(tmp_path):
    task = Bare()
    recipe = {"model": {"d_model": 16, "n_layers": 1}, "training": {"steps": 150, "lr": 5e-3, "eval_episodes": 8}}
    model = mechstat.train(recipe, tmp_path / "run", task=task)
    loss = mechstat.evaluate(model, task).value("loss")
    assert loss < mechstat.evaluate(Coin().bayes, task).value("loss") + 0.02
    lens = mechstat.logit_lens(model, task, n=512)
    assert lens.meta["reference"] == "targets"
    assert lens.value("distance", site="blocks.0.hook_resid_post") == pytest.approx(loss, abs=1e-6)
    assert mechstat.ablate(model, task, site="attn_out", by_position=False).value("loss_change") > 0


@pytest.mark.slow
def test_the_report_says_what_would_enable_what_it_skipped(tmp_path):
    page = mechstat.report(small_model(Bare()), Bare(), tmp_path / "bare.html", n=16).read_text("utf-8")
    skipped = page.partition("What was skipped?")[2].partition("</section>")[0]
    for hint in ("an oracle, bayes or estimators", "statistics(self)", "counterfactuals(self)"):
        assert hint in skipped
