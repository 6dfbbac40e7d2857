"""The parameter server by itself, for users who write their own algorithm."""
