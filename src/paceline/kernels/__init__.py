"""Building blocks that compiled functions in other packages may call."""
