"""Analyses that change activations and watch the output."""
