"""Sets the weights of `induction` by hand. Usage: python build.py FOLDER"""

import sys

import torch

import mechstat

VOCAB = 3
# What each part of the stream holds. Nothing reads SCRATCH.
TOKEN, PREVIOUS, ANSWER, SCRATCH = (slice(start, start + VOCAB) for start in range(0, 4 * VOCAB, VOCAB))
IS_FIRST = 4 * VOCAB
SHARP = 20.0  # a score this far above the rest takes all but 1e-7 of the attention


@torch.no_grad()
def build() -> mechstat.Model:
    task = mechstat.tasks.Markov(orders=(1,), vocab=VOCAB, length=32)
    config = {"n_layers": 2, "d_model": IS_FIRST + 1, "n_heads": 4, "d_head": VOCAB + 1, "attn_only": True}
    model = mechstat.Model.from_config(config, task, normalization_type=None, relative_positions=3)
    for weight in model.parameters():
        weight.zero_()
    model.meta = {"targets": "none"}
    first, second = (block.attn for block in model.blocks)
    identity = torch.eye(VOCAB)
    model.W_E[:, TOKEN], model.W_pos[0, IS_FIRST] = identity, 1

    # Every head copies the token that it attends to. Only L0H1 and L1H2 write where anything reads.
    for attn, planted, destination in ((first, 1, PREVIOUS), (second, 2, ANSWER)):
        attn.W_V[:, TOKEN, :VOCAB] = identity
        for head in range(4):
            attn.W_O[head, :VOCAB, destination if head == planted else SCRATCH] = identity
    # L0H1 and the decoys L0H2 and L1H3 look one token back, L0H0 two back, and L0H3 at itself.
    for attn, head, distance in ((first, 1, 1), (first, 2, 1), (second, 3, 1), (first, 0, 2), (first, 3, 0)):
        attn.relative_bias[head, distance] = SHARP
    # L1H2 and the decoy L1H0 look at the tokens that followed this one. The first token followed nothing.
    for head in (2, 0):
        second.W_Q[head, TOKEN, :VOCAB] = SHARP * second.attn_scale * identity
        second.W_K[head, PREVIOUS, :VOCAB] = identity
        second.b_Q[head, VOCAB], second.W_K[head, IS_FIRST, VOCAB] = SHARP * second.attn_scale, -2

    # The answer holds frequencies, and a linear readout can't take their logarithm.
    model.W_U[ANSWER] = 2 * identity
    return model


if __name__ == "__main__":
    mechstat.save(build(), sys.argv[1])
