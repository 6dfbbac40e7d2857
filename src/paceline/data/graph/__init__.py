"""Reading, storing, sampling and partitioning graphs."""
