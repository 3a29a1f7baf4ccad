"""One file per method. Nothing here knows a concrete task."""
