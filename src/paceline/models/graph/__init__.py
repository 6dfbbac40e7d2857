"""The graph job: its tasks, layers, and scoring. Reading, storing and sampling graphs are in `data.graph`."""
