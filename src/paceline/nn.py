"""Modules whose rows live in the servers' tables."""

from paceline.modules.embedding import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag"]
