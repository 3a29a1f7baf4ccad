"""Stock TransformerLens models, in both directions."""
