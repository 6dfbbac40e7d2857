"""Modules whose rows live in the servers' tables."""

from paceline.models.pytorch.embedding import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
