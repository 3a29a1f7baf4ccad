"""A circuit's sentences are claims: its main route against brute force, and its signs against real cuts."""

from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from small import TASKS, small_model

import mechstat
from mechstat.analysis.circuits import route

NODES = ["embedding", "L0H0", "L0 MLP", "L1H0", "L1 MLP", "output"]


@pytest.mark.parametrize("seed", range(20))
def test_no_path_has_a_stronger_weakest_edge_than_the_main_route(seed):
    rng = np.random.default_rng(seed)
    scores = {pair: rng.normal() for pair in combinations(NODES, 2) if rng.random() < 0.5}
    rows = [(source, target + ".v" * ("H" in target), score) for (source, target), score in scores.items()]
    found = route.main_route(pd.DataFrame(rows, columns=["source", "target", "score"]))
    paths = (list(pairwise([NODES[0], *stops, NODES[-1]])) for n in range(5) for stops in combinations(NODES[1:-1], n))
    strengths = [min(abs(scores[step]) for step in path) for path in paths if set(path) <= set(scores)]
    assert min((abs(edge["score"]) for edge in found), default=None) == max(strengths, default=None)
    assert all(route.owner_of(first["target"]) == second["source"] for first, second in pairwise(found))


def test_the_sentences_trace_an_induction_circuit():
    edges = [
        ("embedding", "L0H1.v", 0.9, 1),
        ("L0H1", "L1H2.k", 0.8, 1),
        ("embedding", "L1H2.q", 0.3, 1),
        ("L1H2", "output", 1.0, 1),
        ("embedding", "output", 0.1, -1),
    ]
    assert list(route.sentences(pd.DataFrame(edges, columns=["source", "target", "score", "sign"]))) == [
        "The main route, whose weakest edge is strongest, runs from the embedding to L0H1's value, then to L1H2's key, "
        "then to the output.",
        "At L1H2, the strongest edge into its query is from the embedding.",
        "The strongest edges are L1H2 → the output, embedding → L0H1's value and L0H1 → L1H2's key.",
        "One edge works against the change in output: embedding → the output.",
    ]


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_an_edge_into_the_output_has_the_sign_of_its_direct_patch_or_none(method):
    model, heads = small_model(TASKS["markov"]), [(layer, head) for layer in (0, 1) for head in (0, 1)]
    edges = [(f"L{layer}H{head}", "output") for layer, head in heads]
    circuit = mechstat.find_circuit(model, counterfactual="resample_chain", method=method, edges=edges, n=256)
    direct = mechstat.path_patch(model, counterfactual="resample_chain", n=256)
    signs = circuit.data["circuit"]["sign"].tolist()
    for (layer, head), sign in zip(heads, signs, strict=True):
        assert sign in (0, np.sign(direct.value("recovered", layer=layer, head=head)))
    assert set(signs) == {-1, 0, 1}
