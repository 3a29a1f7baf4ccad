"""How to call each analysis on any task."""

from functools import partial

from small import TASKS

import mechstat
from mechstat.programs.signature import Signature


def first(functions):
    return next(iter(functions), "any")


def guess(task, causal=True, interleaved=None):
    """A program for any task, with a gather for one head of each of two layers."""
    signature = Signature.of(task.form, interleaved, causal)
    name = "token" if "token" in signature.widths() else "x"
    rows = [
        [0.5 * (row - column) + 0.2 for column in range(task.output.width)] for row in range(signature.widths()[name])
    ]
    return f"""
        # mechstat program 1
        inputs = {signature}
        early = gather({name}, score=2 * back(1), heads="L0H1")
        late = gather({name}, score=0.5 * dot({name}, source(early)), heads="L1H0")
        output = table(tanh(late), {rows})
    """


def verify(model, task, **common):
    interleaved = "y" in model.layout(task.sample(1)).groups
    return mechstat.verify(model, task, guess(task, model.shape.causal, interleaved), **common)


def patching(analysis, **options):
    return lambda model, task, **common: analysis(model, task, first(task.counterfactuals()), **options, **common)


#: The call, its coordinates, and a metric that must be finite somewhere.
ANALYSES = {
    "evaluate": (mechstat.evaluate, ["predictor"], "loss"),
    "compare": (mechstat.compare, ["estimator"], "distance"),
    "logit_lens": (mechstat.logit_lens, ["site"], "pearson"),
    "tuned_lens": (mechstat.tuned_lens, ["site"], "pearson"),
    "ov_alignment": (mechstat.ov_alignment, ["layer", "head"], "cosine"),
    "qk_circuit": (mechstat.qk_circuit, ["layer", "head", "dest", "source"], "score"),
    "head_scores": (mechstat.head_scores, ["layer", "head"], "previous_token"),
    "patch": (patching(mechstat.patch), ["layer", "head"], "recovered"),
    "path_patch": (patching(mechstat.path_patch), ["layer", "head"], "recovered"),
    "attribution_patch": (patching(mechstat.attribution_patch), ["layer", "head"], "error"),
    "ablate": (mechstat.ablate, ["layer", "head"], "loss_change"),
    "shapley": (mechstat.shapley, ["layer", "head"], "shapley"),
    "direct_attribution": (mechstat.direct_attribution, ["component"], "share"),
    "probe": (lambda m, t, **common: mechstat.probe(m, t, first(t.statistics()), **common), ["site"], "r2"),
    "interchange": (
        lambda m, t, **common: mechstat.interchange(m, t, first(t.interchanges()), rank=2, steps=2, **common),
        ["site", "subspace"],
        "recovered",
    ),
    "occam": (mechstat.occam, ["hypothesis"], "weight"),
    "identify": (partial(mechstat.identify, families=["bayes_refitted", "blend"]), ["family", "parameter"], "distance"),
    "find_circuit": (partial(mechstat.find_circuit, method="integrated"), ["source", "target"], "faithfulness"),
    "explain": (partial(mechstat.explain, max_terms=1), ["layer", "head", "term"], "distance"),
    "verify": (verify, ["unit"], "interchange"),
    "decompile": (mechstat.decompile, ["unit"], "interchange"),
}
#: What a task doesn't offer must be refused, and nothing else may be.
REFUSED = {
    "ov_alignment": {"sequential"},
    "interchange": set(TASKS) - {"mean-shift", "variance", "markov", "hidden-lag", "regression"},
    "occam": set(TASKS) - {"markov", "hidden-lag", "regression"},
}
