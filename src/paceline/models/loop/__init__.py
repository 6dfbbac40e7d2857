"""A user's own training loop. Its body takes the place of a job's loss, within the one step loop."""
