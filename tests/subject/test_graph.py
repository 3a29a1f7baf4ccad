"""The graph of writers and readers, and the run under a mask of its edges."""

import pytest
import torch
from small import TASKS, small_model

import mechstat
from mechstat import Component, MechstatError
from mechstat.subject.graph import Graph
from mechstat.subject.masked import MaskedRun
from mechstat.subject.shape import Shape
from mechstat.subject.wiring import Wiring


def named_edges(graph):
    return {(graph.writers[w].name, graph.readers[r].name) for w, r in graph.edges.nonzero().tolist()}


def test_the_edges_of_a_small_model_by_name():
    sizes = {"n_layers": 1, "n_heads": 1, "d_model": 4, "d_head": 4, "d_mlp": 4, "d_out": 1, "causal": True}
    from_embedding = {("embedding", reader) for reader in ("L0H0.q", "L0H0.k", "L0H0.v", "L0 MLP", "output")}
    side_by_side = from_embedding | {("L0H0", "output"), ("L0 MLP", "output")}
    assert named_edges(Graph(Shape(**sizes, has_mlps=True, parallel=True))) == side_by_side
    assert named_edges(Graph(Shape(**sizes, has_mlps=True))) == side_by_side | {("L0H0", "L0 MLP")}


@pytest.mark.parametrize(("name", "count"), [("mean-shift", 110), ("induction", 81), ("markov-1-3", 262)])
def test_the_number_of_edges(name, count):
    assert Graph(mechstat.load(name).shape).edges.sum() == count


@pytest.fixture(params=[(name, norm) for name in ("mean-shift", "markov") for norm in ("pre", "post")], ids="-".join)
def case(request):
    name, norm_placement = request.param
    task = TASKS[name]
    model, base, source = small_model(task, norm_placement).double(), task.sample(5), task.sample(5, seed=1)
    return model, base, source, MaskedRun(Wiring(model), base, source)


def test_every_edge_gives_the_model_and_none_the_counterfactual(case):
    model, base, source, run = case
    mask = Graph(model.shape).edges.double()
    torch.testing.assert_close(run(mask), model.predict(base))
    torch.testing.assert_close(run(0 * mask), model.predict(source))


@pytest.mark.parametrize(
    ("edge", "sender", "receiver"),
    [
        (("L0H1", "L1H0.k"), Component("head", 0, 1), Component("k", 1, 0)),
        (("L0 MLP", "L1H1.v"), Component("mlp_out", 0), Component("v", 1, 1)),
        (("embedding", "L0H0.q"), Component("resid_pre", 0), Component("q", 0, 0)),
        (("L0H0", "L1 MLP"), Component("head", 0, 0), Component("mlp_out", 1)),
        (("L0H1", "output"), Component("head", 0, 1), None),
    ],
    ids=lambda part: " to ".join(part) if isinstance(part, tuple) else "",
)
def test_cutting_one_edge_is_path_patching(case, edge, sender, receiver):
    model, base, source, run = case
    mask = Graph(model.shape).edges.double()
    writers, readers = (
        [node.name for node in nodes] for nodes in (Graph(model.shape).writers, Graph(model.shape).readers)
    )
    mask[writers.index(edge[0]), readers.index(edge[1])] = 0
    p, b, s = map(model.task.output.centre, (run(mask).detach(), model.predict(base), model.predict(source)))
    expected = mechstat.path_patch(model, model.task, source, [sender], receiver, episodes=base).value("recovered")
    assert float(((p - b) * (s - b)).sum() / (s - b).square().sum()) == pytest.approx(expected, abs=1e-8)


def test_the_run_is_differentiable_in_the_mask(case):
    model, *_, run = case
    mask = (0.7 * Graph(model.shape).edges.double()).requires_grad_()
    assert torch.autograd.gradcheck(lambda mask: run(mask).sum(), mask, fast_mode=True)


def test_a_hook_that_the_graph_cannot_replay_is_refused():
    task = TASKS["markov"]
    model = small_model(task)
    model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: 2 * resid)
    with pytest.raises(MechstatError, match="doesn't give this model's output"):
        MaskedRun(Wiring(model), task.sample(3), task.sample(3, seed=1)).check()
