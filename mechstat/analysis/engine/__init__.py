"""What the analyses share: the sample, its grouping, the tally, replacements and contrasts."""
