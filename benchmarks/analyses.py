"""What three analyses of `mean-shift` cost on one thread, in passes of `predict`. Run it on a quiet machine."""

from functools import partial
from statistics import median

import torch
from timing import ratio, times

import mechstat

torch.set_num_threads(1)
model = mechstat.load("mean-shift")
CASES = {
    "logit_lens": (mechstat.logit_lens, (), 4096),
    "probe": (mechstat.probe, ("centred_query",), 4096),
    "patch": (mechstat.patch, ("flip_labels",), 1024),
}

for name, (analysis, arguments, n) in CASES.items():
    rivals = {
        "predict": partial(model.predict, model.task.sample(n)),
        name: partial(analysis, model, model.task, *arguments, n=n),
    }
    seconds = times(rivals, rounds=7)
    passes = ratio(seconds[name], seconds["predict"])
    print(f"{name:<12}{n:>6,} episodes{median(seconds[name]):6.2f} s, passes: {passes}")
