"""The retrieval job."""
