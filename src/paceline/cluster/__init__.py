"""The coordinator, workers and servers as processes: membership, heartbeats and recovery."""
