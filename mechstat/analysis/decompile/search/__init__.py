"""The search for a program: drafts are grown by the moves that promise most, tuned, and pruned."""
