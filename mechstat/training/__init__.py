"""Recipes, the training loop, optimisers and sweeps."""
