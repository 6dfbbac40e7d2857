"""What the jobs share on a GPU. Each module here imports PyTorch, so nothing imports it before a GPU is in use."""
