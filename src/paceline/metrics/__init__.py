"""Objectives, and the figures that measure a model."""
