"""The batch plan, the step loop, metrics and checkpoints."""
