"""Other people's live models, as subjects."""
