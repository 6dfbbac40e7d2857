"""A run's settings: their declarations, their validation, and reading them from flags and files."""
