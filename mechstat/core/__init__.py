"""Episodes, the Task contract, output kinds and errors: what every other folder builds on."""
