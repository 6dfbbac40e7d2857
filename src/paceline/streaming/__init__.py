"""Learning from rows as they arrive: their sources, progressive validation, and publishing."""
