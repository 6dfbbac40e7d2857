"""Graphs: reading, storing, sampling and partitioning them, and GraphSAGE."""
