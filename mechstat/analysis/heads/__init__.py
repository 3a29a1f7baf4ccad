"""Analyses of single heads: their patterns and their weights."""
