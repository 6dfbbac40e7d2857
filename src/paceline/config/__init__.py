"""Every setting of a run: its meaning, its limits and its sources."""
