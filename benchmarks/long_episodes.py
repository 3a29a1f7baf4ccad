"""Jobs whose cost must follow their size. Run it on a quiet machine. Linux only."""

import resource
from functools import partial
from statistics import median

import torch
from timing import ratio, times

import mechstat

torch.set_num_threads(1)

longest = mechstat.tasks.Markov(length=1280)
mechstat.evaluate(longest.bayes, longest, by="query")
print(f"evaluate by query at length 1,280: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")

ablate = partial(mechstat.ablate, mechstat.load("markov-1-3"), mechstat.tasks.Markov(length=640), n=2)
rivals = {"zero": partial(ablate, "zero"), "mean": partial(ablate, "mean"), "mean of 32": partial(ablate, n_mean=32)}
for name, seconds in times(rivals, rounds=1).items():
    print(f"ablate two episodes of length 640, {name}: {median(seconds):.2f} s")

task = mechstat.tasks.Regression()
episodes = task.sample(512)
predictors = {"bayes": task.bayes, "least squares": task.estimators()["least_squares_10"]}
seconds = times({name: partial(predict, episodes) for name, predict in predictors.items()}, rounds=5)
print(f"least squares, in calls of Bayes: {ratio(seconds['least squares'], seconds['bayes'])}")
