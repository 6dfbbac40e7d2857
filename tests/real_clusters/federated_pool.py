"""Start a simulation's workers for CUDA on Ray, and print their processes. No client is trained."""

import json
import sys
import time
from contextlib import ExitStack

from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.workers import WorkerPool
from paceline.launch.private_folder import PrivateFolder
from paceline.trainer.folder import RunFolder

DEADLINE_S = 400

with ExitStack() as held:
    setup = FederatedSetup(FederatedSettings(on="ray", device="cuda", workers=int(sys.argv[1])), {}, None)
    pool = WorkerPool(setup, RunFolder(sys.argv[2]), held.enter_context(PrivateFolder.create()), held)
    workers = [dict(pool._listener.receive(DEADLINE_S)[1].fields) for _ in range(setup.settings.workers)]
    print(json.dumps(workers), flush=True)
    time.sleep(DEADLINE_S)  # The test looks at the workers, and then kills this process.
