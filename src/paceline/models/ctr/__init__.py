"""The click job."""
