"""The sparse linear job."""
