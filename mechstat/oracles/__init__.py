"""Likelihood ratios, posteriors and classical estimators, as pure tensor mathematics in float64."""
