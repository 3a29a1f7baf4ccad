"""The jobs that `release.py` times. They run under either version, so they use only what both have."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch

import mechstat
from mechstat.training.plan import read_plan
from mechstat.training.trainer import Trainer

_LAST: list[mechstat.Model] = []


def warm_up() -> None:
    """Pays for the imports."""
    model = mechstat.load("kernel-smoother")
    mechstat.explain(model, model.task, 1, n=8)
    mechstat.find_circuit(model, model.task, method="attribution", n=8).plot()
    _trainer("mean-shift-quick").train_step()


@cache
def _trainer(name: str) -> Trainer:
    return Trainer(read_plan(name, {"training.precision": "float32"}), torch.device("cpu"))


def steps(name: str) -> None:
    for _ in range(15):
        _trainer(name).train_step()


def run(name: str, seed: str) -> None:
    """A whole run under bf16, which the release ignores on a CPU."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = {"training.precision": "bf16", "training.seed": int(seed)}
        _LAST[:] = [mechstat.train(name, folder, overrides=overrides, device="cpu", progress=False)]


def distance() -> str:
    """Of the last run. It is not timed."""
    (model,) = _LAST
    return f"{mechstat.compare(model, model.task, 'bayes', n=20_000).value('distance'):.4f} nats from Bayes"


def patches(name: str) -> None:
    model = mechstat.load(name)
    mechstat.patch(model, model.task, "flip_labels", ["resid_pre", "attn_out", "mlp_out"], n=128)


def explaining(name: str) -> str:
    model = mechstat.load(name)
    formulas, circuit = mechstat.explain(model, model.task), mechstat.find_circuit(model, model.task)
    return (
        f"formulas {formulas.value('faithfulness'):.3f}, with values {formulas.value('faithfulness_with_values'):.3f}; "
        f"{circuit.meta['size']} edges {circuit.value('faithfulness'):.3f}"
    )


def report(name: str) -> None:
    model = mechstat.load(name)
    with tempfile.TemporaryDirectory() as folder:
        mechstat.report(model, model.task, Path(folder, "report.html"))


def tests() -> str:
    """Those of `make test`, in this version's own checkout."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "2", "-m", "not slow"]
    checkout, environment = Path(mechstat.__file__).parents[1], os.environ | {"OMP_NUM_THREADS": "1"}
    finished = subprocess.run(command, cwd=checkout, env=environment, capture_output=True, text=True, check=False)
    return finished.stdout.splitlines()[-1]


if __name__ == "__main__":
    for line in sys.stdin:
        job, *arguments = json.loads(line)
        print(json.dumps(globals()[job](*arguments)), flush=True)
