"""Seconds and peak memory of `decompile` at its defaults, each model in a process of its own. Linux only."""

import resource
import subprocess
import sys
import time

import mechstat

if len(sys.argv) == 2:
    model, began = mechstat.load(sys.argv[1]), time.perf_counter()
    result = mechstat.decompile(model, model.task)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    scores = f"{result.meta['n_constants']} | {result.value('explained'):.3f}"
    print(f"| `{sys.argv[1]}` | {seconds:.0f} | {peak:.1f} GB | {scores} |")
else:
    for name in ("mean-shift", "variance", "markov-1-3", "regression-10"):
        subprocess.run([sys.executable, __file__, name], check=True)
