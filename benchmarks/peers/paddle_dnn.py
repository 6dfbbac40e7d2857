"""The click DNN in Paddle, with a sparse table and lazy Adam: `paddle_dnn.py ROWS.npz dynamic|static`.

The rows are already arrays, so Paddle pays nothing for reading or parsing. Prints what it timed.
"""

import json
import sys
import time

import numpy as np
import paddle
from paddle import nn

BATCH, WARM_UP = 1000, 5


class Dnn(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1_000_001, 10, sparse=True)
        self.layers = nn.Sequential(
            *(nn.Linear(273, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()),
            nn.Linear(400, 1),
        )

    def forward(self, ids, numbers, labels):
        logits = self.layers(paddle.concat([self.table(ids).reshape([-1, 260]), numbers], 1))
        return nn.functional.binary_cross_entropy_with_logits(logits, labels)


def dynamic_step():
    model = Dnn()
    optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters(), lazy_mode=True)

    def step(batch):
        model(**{name: paddle.to_tensor(array) for name, array in batch.items()}).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def static_step():
    paddle.enable_static()
    loss = Dnn()(
        paddle.static.data("ids", [BATCH, 26], "int64"),
        paddle.static.data("numbers", [BATCH, 13], "float32"),
        paddle.static.data("labels", [BATCH, 1], "float32"),
    )
    paddle.optimizer.Adam(1e-3, lazy_mode=True).minimize(loss)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    return lambda batch: executor.run(feed=batch, fetch_list=[loss])


if __name__ == "__main__":
    rows = dict(np.load(sys.argv[1]))
    step = {"dynamic": dynamic_step, "static": static_step}[sys.argv[2]]()
    steps = len(rows["ids"]) // BATCH
    for number in range(steps):
        if number == WARM_UP:
            began = time.time()
        step({name: array[number * BATCH : (number + 1) * BATCH] for name, array in rows.items()})
    print(json.dumps({"rows": (steps - WARM_UP) * BATCH, "began": began, "seconds": time.time() - began}))
