"""Result tables, their intervals, and the few kinds of plot."""
