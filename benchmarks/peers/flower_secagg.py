"""Flower's rounds with and without SecAgg+, all in one process. Arguments: parameters, sites, rounds.

Its own workflow and client mod do the work, with their default quantisation. Messages are handed over in memory, as
in paceline's simulation, and every site is a neighbour of all, as in paceline at this size.
"""

import json
import logging
import os
import sys
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.common import Context, RecordDict, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.server.workflow.default_workflows import default_fit_workflow
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

parameters, sites, rounds = map(int, sys.argv[1:])
logging.getLogger("flwr").setLevel(logging.ERROR)
TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1  # Its runtime would set these.
change = np.random.default_rng(0).normal(0, 0.01, parameters).astype(np.float32)


class Site(NumPyClient):
    def fit(self, values, config):
        return [values[0] + change], 1000, {}


class InMemoryGrid:
    def __init__(self, mods):
        self.run, self._app = Run.create_empty(1), ClientApp(lambda context: Site().to_client(), mods=mods)
        self._contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in range(2, 2 + sites)}

    def get_node_ids(self):
        return list(self._contexts)

    def send_and_receive(self, messages, timeout=None):
        return [self._app(_own_copy(each), self._contexts[each.metadata.dst_node_id]) for each in messages]


def _own_copy(message):
    """The mod takes entries out of a message's settings, which the workflow shares among its messages."""
    records = message.content
    message.content = RecordDict({name: type(each)(dict(each)) for name, each in records.items()})
    return message


def seconds_a_round(fit, mods):
    times, seen = [], []

    def timed(grid, context):
        began = time.process_time()
        fit(grid, context)
        times.append(time.process_time() - began)

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=sites,
        min_available_clients=sites,
        initial_parameters=ndarrays_to_parameters([np.zeros(parameters, np.float32)]),
        evaluate_fn=lambda number, values, config: seen.append(values[0]),
    )
    context = LegacyContext(Context(1, 0, {}, RecordDict(), {}), ServerConfig(num_rounds=rounds), strategy)
    DefaultWorkflow(timed)(InMemoryGrid(mods), context)
    assert np.abs(seen[-1] - rounds * change).max() < 1e-4, "The rounds have not been applied."
    return float(np.median(times))


plain = seconds_a_round(default_fit_workflow, [])
secure = seconds_a_round(SecAggPlusWorkflow(sites, sites // 2 + 1), [secaggplus_mod])
print(json.dumps({"plain": plain, "secure": secure}))
