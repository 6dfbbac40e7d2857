"""Training a user's own PyTorch model. Start reading at `training.py`, then `learner.py` and `optimiser.py`."""
