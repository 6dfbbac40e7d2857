"""Fully connected layers, on the fastest matrix kernel at hand."""
