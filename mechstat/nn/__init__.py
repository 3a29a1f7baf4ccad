"""The model. This folder alone knows hook names and token positions."""
