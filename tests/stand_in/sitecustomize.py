"""Every Python process that has this folder on its PYTHONPATH sees the stand-in as its one GPU."""

import stand_in_gpu

stand_in_gpu.install()
