"""What is asked of a model before its heads are looked at."""

from functools import partial
from typing import NamedTuple

from mechstat.analysis.behaviour.adequacy import best_constant, constant_loss
from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study
from mechstat.core.episodes import concatenate
from mechstat.core.task import has, predictors

# A model has learned something if it goes this share of the way from the best constant to Bayes.
_LEAST_SKILL = 0.05
# An overconfident one must go further once it is toned down, since the best of several scales flatters random weights.
_LEAST_SKILL_TONED_DOWN, _STANDARD_ERRORS = 0.25, 4
_SCALES = [0.5**halvings for halvings in range(1, 11)]
_QUERIES_FOR_SKILL, _MOST_EPISODES_FOR_SKILL = 2048, 512


class Skill(NamedTuple):
    #: As it is, or once toned down.
    beats_a_constant: bool
    constant_loss: float
    #: What its output must be scaled by for that. It is 1 unless the model is overconfident.
    scale: float = 1.0


def skill(study: Study, sample: Sample) -> Skill:
    wanted = min(_MOST_EPISODES_FOR_SKILL, _QUERIES_FOR_SKILL // len(study.grouping.queries))
    episodes = concatenate([chunk.episodes for chunk in sample.for_fitting(max(sample.n, wanted), "skill")])
    output, prediction, targets = study.output, study.predict(episodes), study.at_queries(episodes.targets)
    unskilled_loss = constant_loss(output, targets)
    if has(study.task, "bayes"):
        # Bayes's answers, unlike drawn targets, carry no noise that could hide a small gain.
        bayes = study.at_queries(predictors(study.task)["bayes"](episodes))
        miss, constant = partial(output.distance, bayes), output.pooled_mean(bayes)
        of_constant = float(miss(constant).mean())
        enough, enough_toned_down = (1 - _LEAST_SKILL) * of_constant, (1 - _LEAST_SKILL_TONED_DOWN) * of_constant
    else:
        miss, constant = partial(output.loss, targets=targets), best_constant(prediction)
        enough, enough_toned_down = unskilled_loss, (1 - _LEAST_SKILL) * unskilled_loss
    if miss(prediction).mean() < enough:
        return Skill(True, unskilled_loss)
    variation = prediction - best_constant(prediction)
    # An overconfident model's own mean is exaggerated too.
    centres = {scale: constant if has(study.task, "bayes") else scale * constant for scale in _SCALES}
    misses = {scale: miss(centre + scale * variation).mean(1) for scale, centre in centres.items()}
    scale = min(misses, key=lambda each: float(misses[each].mean()))
    chance = _STANDARD_ERRORS * misses[scale].std() / len(episodes) ** 0.5
    if misses[scale].mean() < min(enough_toned_down, float(enough - chance)):
        return Skill(True, unskilled_loss, scale)
    return Skill(False, unskilled_loss)
