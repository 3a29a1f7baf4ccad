"""Statistics that know nothing of models: intervals, metrics and fits."""
