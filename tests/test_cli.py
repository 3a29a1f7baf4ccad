"""The train, sweep and list commands."""

import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from others import min_gpt
from training.tiny_runs import (
    as_toml,
    before_step,
    coin_recipe,
    contents,
    exit_code,
    forked,
    needs_fork,
    run_sweeps_inline,
    same_weights,
    tiny,
    train,
)

import mechstat
from mechstat.checkpoints import zoo
from mechstat.cli import _values, main
from mechstat.tasks._names import BUILT_IN


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with tiny.toml. What would be a traceback is an exception here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer installs its own
    Path("tiny.toml").write_text(as_toml(tiny()))
    run_sweeps_inline(monkeypatch)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["mechstat", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["--version"]])
def test_help_imports_nothing_heavy(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "mechstat", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in done.stderr.splitlines()}
    assert "mechstat" in done.stdout
    assert "typer" in imported
    assert imported.isdisjoint({"torch", "transformer_lens", "pandas", "numpy"})


def test_train_makes_the_run_that_python_does(run):
    line = "train tiny.toml -o run --seed 3 --set training.steps=4 --set training.optimizer=muon --device cpu"
    first = run(line)
    expected = train(tiny(training={"seed": 3, "steps": 4, "optimizer": "muon"}), "python")
    assert same_weights(mechstat.load("run"), expected)
    last = expected.history.iloc[-1]
    assert first == (0, f"Saved run: step 4, loss {last['loss']:.4f} (Bayes {last['bayes_loss']:.4f})\n", "")
    assert run(line).out.startswith("Already trained in run: step 4")


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("training.steps=1e4", 10000),
        ("training.lr=.01", 0.01),
        ("training.compile=True", True),
        ("training.betas=[0.5, 0.6]", [0.5, 0.6]),
        ('training.frozen=["W_Q","W_K"]', ["W_Q", "W_K"]),
        ("training.frozen=[W_Q,W_K]", ["W_Q", "W_K"]),
        ("training.frozen=attn", ["attn"]),
        ("task.shift_std = 9", 9),
        ("curriculum.shift_std={start=0, steps=5}", {"start": 0, "steps": 5, "power": 1}),
    ],
)
def test_a_dry_run_shows_what_set_did_and_writes_nothing(run, tmp_path, assignment, value):
    before = contents(tmp_path)
    done = run(f"train tiny.toml -o deep/run --dry-run --set {shlex.quote(assignment)}")
    table, key = assignment.partition("=")[0].strip().split(".")
    assert json.loads(done.out)[table][key] == value
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train tiny.toml", "with -o DIR"),
        ("train missing.toml -o run", "no recipe file"),
        ("train mean-shfit -o run", "Did you mean 'mean-shift'"),
        ("train tiny.toml -o run --set steps", "Expected KEY=VALUE"),
        ("train tiny.toml -o run --set training.step=1", "Did you mean 'training.steps'"),
        ("train tiny.toml -o run --set training.lr=1 --set training.lr=2", "given twice"),
        ("train tiny.toml -o run --seed 1 --set training.seed=2", "disagree"),
        ("train tiny.toml -o run --seed -1", "training.seed = -1"),
        ("train tiny.toml -o run --device abacus", "can't be used"),
        ("train tiny.toml -o tiny.toml/run", "is a file"),
        ("train tiny.toml -o tiny.toml/run --dry-run", "is a file"),
        ("train tiny.toml -o . --dry-run", "holds other files"),
        ("train tiny.toml --dry-run --set training.frozen=nothing", "weight to freeze"),
        ("sweep tiny.toml -o run --seeds 0-2", "training.seed = '0-2'"),
        ("sweep tiny.toml -o run --grid training.lr=", "list of values"),
    ],
)
def test_an_error_is_one_message_and_a_failing_exit(run, line, message):
    done = run(line)
    assert (done.code, done.out, done.err.count("Error: ")) == (1, "", 1)
    assert message in done.err
    assert not Path("run").exists()


def test_an_unknown_option_is_not_dropped(run):
    done = run("train tiny.toml -o run --sead 1")
    assert done.code == 2
    assert "--sead" in done.err


@needs_fork
def test_ctrl_c_stops_cleanly_and_the_same_command_resumes(run, monkeypatch):
    line, waiting = "train tiny.toml -o run --device cpu", multiprocessing.get_context("fork").Event()

    def wait(_):
        waiting.set()
        for _ in range(6000):
            time.sleep(0.05)

    def command():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
        before_step(monkeypatch, 3, wait)
        sys.argv, sys.stderr = ["mechstat", *line.split()], Path("stderr").open("w")  # noqa: SIM115
        main()

    process = forked(command)
    assert waiting.wait(300)
    os.kill(process.pid, signal.SIGINT)
    assert exit_code(process) == 130
    assert Path("stderr").read_text() == "Stopped. Run the same command again to resume.\n"
    assert run(line).code == 0
    assert same_weights(mechstat.load("run"), train(tiny(), "unbroken"))


def test_a_users_task_comes_from_the_recipe_or_from_set(run, tmp_path):
    coin_recipe(tmp_path / "project")
    Path("bare.toml").write_text(as_toml(tiny(task={})))
    assert run("train project/coin.toml -o a --device cpu").code == 0
    assert run("train bare.toml -o b --device cpu --set task.name=project/coin.py:Coin").code == 0
    assert mechstat.load("a").meta["task"]["name"] == "Coin"
    assert same_weights(mechstat.load("a"), mechstat.load("b"))


def test_sweep_reads_lists_in_a_grid(run):
    done = run("sweep tiny.toml -o out --grid training.frozen=[],[W_Q,W_K] --grid model.act_fn=relu,gelu --seeds 3,4")
    assert (done.code, done.out.count("trained")) == (0, 8)
    (folder,) = Path("out").glob("*W_Q,W_K*/model.act_fn=relu/seed-4")
    recipe = mechstat.load(folder).meta["recipe"]
    assert (recipe["training"]["frozen"], recipe["model"]["act_fn"]) == (["W_Q", "W_K"], "relu")


def test_a_sweep_with_a_failed_run_shows_the_rest_and_fails(run):
    line = "sweep tiny.toml -o out --grid training.lr=1e-3,1e30"
    assert run(f"{line} --dry-run").out.count("planned") == 2
    assert not Path("out").exists()
    done = run(line)
    assert (done.code, done.out.count("trained"), done.out.count("failed")) == (1, 1, 1)
    assert "1 of 2 runs failed" in done.err
    assert "Lower training.lr" in done.err


def test_list_names_every_recipe_and_task(run):
    done = run("list")
    models, _, tasks = done.out.partition("Tasks:")
    assert done.code == 0
    assert "mean-shift" in zoo.names()
    assert sorted(line.split()[0] for line in models.splitlines() if line.startswith("  ")) == zoo.names()
    assert [line.split()[0] for line in tasks.strip().splitlines()] == list(BUILT_IN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"a,b","c"', ["a,b", "c"]),
        ("'a,[b',c", ["a,[b", "c"]),
        ('["a,b", "]"],[]', [["a,b", "]"], []]),
        (r'"a\",b",1', ['a",b', 1]),
        ("it's,isn't", ["it's", "isn't"]),
    ],
)
def test_a_grid_is_not_split_inside_quotes(text, expected):
    assert _values(text) == expected


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.usefixtures("quick_fits")
def test_decompile_prints_and_saves_the_program(run, tmp_path):
    outcome = run(f"decompile induction --set length=8 --max-constants 6 -n 8 -o {tmp_path / 'found.txt'}")
    program = mechstat.Program.load(tmp_path / "found.txt")
    assert str(program) in outcome.out
    assert ["L0H1"] in program.heads
    assert program.n_constants <= 6


def test_explain_prints_the_formulas(run):
    outcome = run("explain induction --set length=12 --max-terms 1 -n 8")
    assert outcome.code == 0
    assert "L0H1   attends to the previous token" in outcome.out
    assert "Did you mean 'induction'" in run("explain inductoin").err


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.parametrize("config", ["n_heads=2", "sizes.yaml"])
def test_config_says_what_someone_elses_weights_cannot_tell(run, config):
    torch.save(min_gpt().state_dict(), "theirs.pt")
    Path("sizes.yaml").write_text("n_head: 2\nlr: 0.001\n")
    line = "report theirs.pt --task markov --set length=8 --sections performance -n 16"
    assert "--config n_heads=4" in run(line).err
    assert "--task markov --set length=8" in run(f"{line} --config {config} --set vocab=5").err
    assert "it needs a list, as in [1]" in run(f"{line} --config {config} --set orders=1").err
    assert run(f"{line} --config {config}").code == 0
    assert "2 layers, 2 heads" in Path("report.html").read_text("utf-8")
