"""Small Hugging Face GPT-2s, trained on tasks that mechstat lacks, as a stranger's would be."""

import numpy as np
import torch
import torch.nn.functional as F
from common import RUNS
from jaxtyping import Int
from transformers import GPT2Config, GPT2LMHeadModel

import mechstat

Symbols = Int[np.ndarray, "episode position"]


class Puzzle(mechstat.Task):
    """A prompt, a separator (the last token of the vocabulary), and the answer. Only the answer is trained on."""

    n_symbols: int = 20
    prompt_length: int = 8

    def prompts(self, n: int, rng: np.random.Generator) -> Symbols:
        return rng.integers(self.n_symbols, size=(n, self.prompt_length))

    def answers(self, prompts: Symbols) -> Symbols:
        raise NotImplementedError

    @property
    def output(self) -> mechstat.Categorical:
        return mechstat.Categorical(self.n_symbols + 1)

    @property
    def form(self) -> mechstat.Tokens:
        answer = self.answers(self.prompts(1, np.random.default_rng(0)))
        return mechstat.Tokens(self.n_symbols + 1, self.prompt_length + answer.shape[1])

    @property
    def queries(self) -> slice:
        return slice(self.prompt_length, None)

    def draw(self, n: int, rng: np.random.Generator) -> mechstat.Episodes:
        prompts = self.prompts(n, rng)
        tokens = np.concatenate([prompts, np.full((n, 1), self.n_symbols), self.answers(prompts)], 1)
        return mechstat.Episodes({"tokens": tokens[:, :-1]}, targets=tokens[:, 1:])


class Reverse(Puzzle):
    def answers(self, prompts: Symbols) -> Symbols:
        return prompts[:, ::-1]


class Sort(Puzzle):
    """Of distinct symbols."""

    n_symbols: int = 120
    prompt_length: int = 6

    def prompts(self, n: int, rng: np.random.Generator) -> Symbols:
        return rng.random((n, self.n_symbols)).argsort(1)[:, : self.prompt_length]

    def answers(self, prompts: Symbols) -> Symbols:
        return np.sort(prompts, 1)


class Majority(Puzzle):
    """The most frequent symbol. A tie goes to the one that comes first in the prompt."""

    n_symbols: int = 5
    prompt_length: int = 15

    def answers(self, prompts: Symbols) -> Symbols:
        counts = (prompts[:, :, None] == prompts[:, None]).sum(-1)
        return np.take_along_axis(prompts, counts.argmax(1)[:, None], 1)


class Largest(Puzzle):
    n_symbols: int = 40

    def answers(self, prompts: Symbols) -> Symbols:
        return prompts.max(1, keepdims=True)


class Count(Puzzle):
    """How many of the prompt's symbols are 0. It holds only the first three."""

    n_symbols: int = 10

    def prompts(self, n: int, rng: np.random.Generator) -> Symbols:
        return rng.integers(3, size=(n, self.prompt_length))

    def answers(self, prompts: Symbols) -> Symbols:
        return (prompts == 0).sum(1, keepdims=True)


#: Each task, with its model's layers, heads and steps of training.
PUZZLES = {
    "reverse": (Reverse(), 2, 2, 600),
    "sort": (Sort(), 1, 2, 4000),
    "majority": (Majority(), 1, 2, 1500),
    "largest": (Largest(), 1, 2, 1500),
    "count": (Count(), 1, 2, 1000),
}
#: These played no part in the design of the search.
UNSEEN = ("largest", "count")


def trained(name: str) -> tuple[GPT2LMHeadModel, Puzzle]:
    """It is trained once, and then kept among the runs."""
    task, n_layers, n_heads, steps = PUZZLES[name]
    folder = RUNS / "small-gpt2s" / name
    if not folder.exists():
        torch.manual_seed(0)
        sizes = {"vocab_size": task.form.vocab, "n_positions": task.form.length, "n_embd": 64}
        unused = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": None, "eos_token_id": None}
        model = GPT2LMHeadModel(GPT2Config(n_layer=n_layers, n_head=n_heads, **sizes, **unused))
        _train(model, task, steps)
        model.save_pretrained(folder)
    return GPT2LMHeadModel.from_pretrained(folder).eval(), task


def _train(model: GPT2LMHeadModel, task: Puzzle, steps: int) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps, cycle_momentum=False)
    for step in range(steps):
        episodes = task.sample(128, seed=1000 + step)
        logits = model(episodes.inputs["tokens"]).logits[:, task.queries]
        loss = F.cross_entropy(logits.flatten(0, 1), episodes.targets[:, task.queries].flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    print(f"{task} ended at a loss of {loss:.4f}")
