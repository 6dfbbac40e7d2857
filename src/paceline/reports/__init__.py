"""A run's report: one HTML page with charts, which needs no network."""
