"""Our checkpoint format, the bundled zoo, and other people's formats."""
