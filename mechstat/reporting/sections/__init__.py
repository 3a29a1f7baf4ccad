"""One file for each question that the report asks: what it runs, its figures and its sentence."""
