"""Only the forward and backward pass of the click DNN's layers: `dense_alone.py LAYERS.npz KERNEL STEPS`.

The weights and inputs are from the middle of a real run, so that as many values are zero. Prints what it timed.
"""

import json
import sys
import time
from collections import deque

import numpy as np

from paceline.machine import keep_freed_memory
from paceline.models.layers import mlp
from paceline.models.layers.choice import make_kernel

BATCH, WARM_UP = 1000, 5

if __name__ == "__main__":
    keep_freed_memory()
    values, kernel, steps = dict(np.load(sys.argv[1])), make_kernel(sys.argv[2]), int(sys.argv[3])
    batches = values.pop("inputs").reshape(-1, BATCH, 273)
    errors = np.random.default_rng(0).uniform(-1, 1, BATCH).astype(np.float32)
    for number in range(steps):
        if number == WARM_UP:
            began = time.time()
        layers = mlp.Mlp(kernel, values, 3)
        deque(layers.backward(layers.forward(batches[number % len(batches)])[1], errors)[1], 0)
    print(json.dumps({"rows": (steps - WARM_UP) * BATCH, "began": began, "seconds": time.time() - began}))
