"""Peak memory of three analyses on `mean-shift`, each size in a process of its own. Linux only."""

import resource
import subprocess
import sys

import mechstat

ANALYSES = {"logit_lens": (), "probe": ("centred_query",), "patch": ("flip_labels",)}

if len(sys.argv) == 3:
    name, n, model = sys.argv[1], int(sys.argv[2]), mechstat.load("mean-shift")
    getattr(mechstat, name)(model, model.task, *ANALYSES[name], n=n)
    print(f"{name:<12}{n:>8,} episodes{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:7.0f} MB")
else:
    for name in ANALYSES:
        for n in (10_000, 100_000):
            subprocess.run([sys.executable, __file__, name, str(n)], check=True)
