"""The built-in jobs, one folder each, and the layers that they share."""
