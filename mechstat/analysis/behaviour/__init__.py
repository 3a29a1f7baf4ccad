"""Analyses of a model's outputs alone."""
