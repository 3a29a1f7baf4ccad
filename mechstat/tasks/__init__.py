"""The built-in tasks, one to a file. They use nothing that a user's task can't."""

from mechstat.tasks.markov import Markov
from mechstat.tasks.mean_shift import MeanShift
from mechstat.tasks.regression import Regression
from mechstat.tasks.variance import Variance

__all__ = ["Markov", "MeanShift", "Regression", "Variance"]
