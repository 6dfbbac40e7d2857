"""Run a command as a Ray job, print its log and exit with its status.

`ray job submit` hands the command to this same job manager, but through the dashboard, which the tests never start.
"""

import asyncio
import shlex
import sys

import ray
from ray._private.ray_constants import KV_HEAD_NODE_ID_KEY, KV_NAMESPACE_JOB
from ray.dashboard.modules.job.job_manager import JobManager


async def submit(command):
    node = ray._private.worker.global_worker.node
    # The dashboard leaves this note, by which a job's command runs on the head.
    node.get_gcs_client().internal_kv_put(KV_HEAD_NODE_ID_KEY, node.node_id.encode(), True, KV_NAMESPACE_JOB)
    manager = JobManager(node.get_gcs_client(), node.get_logs_dir_path())
    job = await manager.submit_job(entrypoint=shlex.join(command))
    while not (await manager.get_job_status(job)).is_terminal():  # The test holds the deadline.
        await asyncio.sleep(0.2)
    print(manager.get_job_logs(job))
    return (await manager.get_job_info(job)).driver_exit_code != 0


ray.init(namespace="_ray_internal_dashboard")
sys.exit(asyncio.run(submit(sys.argv[1:])))
