"""Trained models, used without a cluster."""
