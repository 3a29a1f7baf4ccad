"""Someone else's live model, edited by temporary hooks. Each library supplies only a runner and a readout."""
