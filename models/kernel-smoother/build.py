"""Sets the weights of `kernel-smoother` by hand. Usage: python build.py FOLDER"""

import math
import sys

import torch

import mechstat

DIM = 16
# What each coordinate of the stream holds. Nothing reads SCRATCH.
X, LABEL, IS_QUERY, ANSWER, SCRATCH = slice(DIM), DIM, DIM + 1, DIM + 2, DIM + 3
SHUT = 1e4  # a score this far below the rest gets no attention


@torch.no_grad()
def build() -> mechstat.Model:
    task = mechstat.tasks.MeanShift(dim=DIM, shift_std=0.0)
    config = {"n_layers": 1, "d_model": DIM + 4, "n_heads": 4, "d_head": DIM + 1, "attn_only": True}
    model = mechstat.Model.from_config(
        config, task, attention_dir="bidirectional", normalization_type=None, positions="none"
    )
    for weight in model.parameters():
        weight.zero_()
    model.meta = {"targets": "none"}
    embed, attn = model.embed, model.blocks[0].attn
    embed.W_x[:, X] = embed.W_query[:, X] = torch.eye(DIM)
    embed.W_y[0, LABEL] = embed.b_query[IS_QUERY] = 1
    attn.b_Q[:, DIM] = attn.attn_scale

    # Head 1 is the smoother: it scores x · x' / sqrt(32) over the context, and averages the labels.
    # Head 0 attends and averages in the same way, but nothing reads what it writes.
    for head, destination in ((1, ANSWER), (0, SCRATCH)):
        attn.W_Q[head, X, :DIM] = torch.eye(DIM) * attn.attn_scale / math.sqrt(32)
        attn.W_K[head, X, :DIM] = torch.eye(DIM)
        attn.W_K[head, IS_QUERY, DIM] = -SHUT
        attn.W_V[head, LABEL, 0] = attn.W_O[head, 0, destination] = 1
    # Head 2 would copy labels into the answer, but attends only to the query, which has none.
    attn.W_K[2, IS_QUERY, DIM] = SHUT
    attn.W_V[2, LABEL, 0] = attn.W_O[2, 0, ANSWER] = 1
    # Head 3 attends evenly, and its output is by far the largest.
    attn.W_V[3, LABEL, 0], attn.W_O[3, 0, SCRATCH] = 1, 100

    # The tangent to logit(p) at one half.
    model.W_U[ANSWER], model.b_U[0] = 4, -2
    return model


if __name__ == "__main__":
    mechstat.save(build(), sys.argv[1])
