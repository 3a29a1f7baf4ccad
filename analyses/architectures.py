"""Linear attention against gradient descent and GD++, in five minutes. It trains a wider model and a looped one."""

import textwrap

import pandas as pd
import torch
from common import HERE, RUNS, fill, markdown

import mechstat
from mechstat.results.text import with_interval

GD_PLUS_PLUS = (HERE / "hand_written/gd-plus-plus.txt").read_text("utf-8")
#: Each is `linear-attention-deep` with these changes.
OTHERS = {
    "wide": {"model.d_model": 16, "model.attn_scale": 20.0, "init.copy_blocks": False, "training.lr": 3e-3},
    "looped": {"model.n_layers": 4, "model.n_distinct_layers": 1},
}


def trained(name: str) -> mechstat.Model:
    return mechstat.train("linear-attention-deep", RUNS / f"linear-attention-{name}", overrides=OTHERS[name])


def cell(result: mechstat.Result, metric: str, **coordinates: object) -> str:
    rows = result.table[result.table["metric"] == metric]
    for name, value in coordinates.items():
        rows = rows[rows[name] == value]
    return with_interval(*rows[["value", "low", "high"]].iloc[0])


def listing(text: object) -> str:
    return f"```text\n{str(text).rstrip()}\n```"


def one_step() -> None:
    model = mechstat.load("linear-attention")
    n_examples, dim = model.task.n_points - 1, model.task.dim
    best = mechstat.Program(f"""
        # mechstat program 1
        inputs = Pairs(dim={dim}, layout="joined", attention="bidirectional")
        step = gather(y, score=dot(x, source(x)), linear=True, heads="L0H0")
        output = step / {n_examples + dim + 1}
    """)
    proof, named = mechstat.verify(model, model.task, best), mechstat.identify(model, model.task)
    text = (
        f"That step, with nothing fitted, has `explained` {cell(proof, 'explained')} and `interchange` "
        f"{cell(proof, 'interchange')}. `identify` names `{named.meta['best']}`, with "
        f"{named.value('estimate', family='gradient_descent', parameter='steps'):.0f} step at a rate of "
        f"{cell(named, 'estimate', family='gradient_descent', parameter='rate')}, "
        f"where the best is {n_examples}/{n_examples + dim + 1} = {n_examples / (n_examples + dim + 1):.4f}."
    )
    fill("one gradient step", textwrap.fill(text, 140))


def without_whitening(program: str) -> str:
    """Plain gradient descent: the points stay as they are."""
    lines = [f"{line[:3]} = x" if line.startswith("x_") else line for line in program.splitlines()]
    return "\n".join(lines)


def gd_plus_plus() -> None:
    deep, wide, rows = mechstat.load("linear-attention-deep"), trained("wide"), []
    programs = {"GD++": GD_PLUS_PLUS, "gradient descent": without_whitening(GD_PLUS_PLUS)}
    for label, model in (("`linear-attention-deep`", deep), ("the same, 16 wide", wide)):
        for name, program in programs.items():
            proof = mechstat.verify(model, model.task, program, fit=True)
            heads = [f"L{layer}H0" for layer in range(3)]
            rows.append(
                {
                    "Model": label,
                    "Its error": f"{proof.value('model_distance_from_bayes'):.2g}",
                    "Program": name,
                    "Its own error": f"{proof.value('distance_from_bayes'):.2g}",
                    "`explained`": cell(proof, "explained"),
                    "`pattern_explained` by layer": _listed(proof, "pattern_explained", heads),
                    "`share` by layer": _listed(proof, "share", heads),
                }
            )
            if model is deep and name == "GD++":
                fill("gd++ program", listing(proof.fitted))
    fill("gd++ scores", markdown(pd.DataFrame(rows)))


def _listed(proof: mechstat.Result, metric: str, units: list[str]) -> str:
    return ", ".join(f"{proof.value(metric, unit=unit):z.2f}" for unit in units)


@torch.no_grad()
def condition_numbers(model: mechstat.Model) -> list[float]:
    """After each layer, the median over episodes for the points that the stream then holds."""
    _, cache = model.run_with_cache(model.task.sample(1024))
    embedding = torch.cat([model.embed.W_x, model.embed.W_y])
    numbers = []
    for stream in (cache["resid_pre", 0], *(cache["resid_post", layer] for layer in range(model.cfg.n_layers))):
        points = ((stream - model.embed.b_x) @ embedding.inverse())[..., :-1]
        numbers.append(float(torch.linalg.cond(points.mT @ points).median()))
    return numbers


def loops() -> None:
    model = trained("looped")
    lenses = {"as the model reads it": mechstat.logit_lens, "under the tuned lens": mechstat.tuned_lens}
    columns = {}
    for name, lens in lenses.items():
        distances = lens(model, model.task, "bayes").table.query("metric == 'distance'")
        columns[f"Error {name}"] = [with_interval(*row) for row in distances[["value", "low", "high"]].to_numpy()]
    columns["Condition number of XᵀX"] = [f"{number:.2f}" for number in condition_numbers(model)]
    fill("loops", markdown(pd.DataFrame({"Loops": range(model.cfg.n_layers + 1), **columns}).astype(str)))


if __name__ == "__main__":
    one_step()
    gd_plus_plus()
    loops()
