"""Users' own PyTorch models."""
