"""The example's pods, with no Kubernetes: each test plays the Job's controller and the cluster's DNS.

A pod is a host of its own. The Dockerfile's entry point runs there as process 1, with the manifest's arguments and
variables. Only the paths of the volumes differ.
"""

import json
import re
import signal

import pytest
import yaml
from hosts import example
from support import DEADLINE_S
from watching import ENDLESS, JOB, slowed

pytestmark = pytest.mark.clusters

SERVICE, MANIFEST = yaml.safe_load_all(example("kubernetes/job.yaml").read_text())
POD = MANIFEST["spec"]["template"]["spec"]
ENTRY_POINT = json.loads(re.search("ENTRYPOINT (.*)", example("kubernetes/Dockerfile").read_text())[1])
INDEXES = range(MANIFEST["spec"]["completions"])
UNTIL_STOPPED = [*ENDLESS, *slowed(len(INDEXES))]


class IndexedJob:
    def __init__(self, site, rows):
        self._site, self.hosts, self.pods = site, {}, {}
        (site.folder / "train").symlink_to(rows)
        (site.home / ".config/paceline").rename(site.folder / "keys")  # Only the manifest says where they are.

    def start(self, index, options):
        self.hosts[index] = self._site.add(f"{MANIFEST['metadata']['name']}-{index}")
        self.start_container(index, options)

    def start_container(self, index, options):
        host, (container,) = self.hosts[index], POD["containers"]
        variables = {each["name"]: self._mounted(each["value"]) for each in container["env"]}
        command = [*ENTRY_POINT, *map(self._mounted, container["args"]), *options]
        contained = ["unshare", "--pid", "--fork", "--mount-proc", *command]
        self.pods[index] = host.start(*contained, env=variables | {"JOB_COMPLETION_INDEX": str(index)})

    def publish(self, index):
        assert POD["subdomain"] == SERVICE["metadata"]["name"]
        self._site.publish(f"{self.hosts[index].name}.{POD['subdomain']}", self.hosts[index].address)

    def start_all(self, options):
        for index in INDEXES:
            self.start(index, options)
            self.publish(index)

    def check(self):
        for pod in self.pods.values():
            assert pod.is_running, pod.said

    def stop(self):
        self.pods[0].signal(signal.SIGTERM)
        for pod in self.pods.values():
            pod.ended(130)

    def _mounted(self, text):
        return re.sub("^/keys", f"{self._site.folder}/keys", text.replace("/shared", str(self._site.folder)))


@pytest.fixture
def job(site, rows, run):
    job = IndexedJob(site, rows)
    run.check = job.check
    return job


def test_pods_wait_for_a_name_that_resolves_late(job, run):
    for index in INDEXES:
        job.start(index, JOB)
    run.until(lambda: all("Waiting for train-0.train" in pod.said for pod in job.pods.values()), "all wait")
    job.publish(0)
    for pod in job.pods.values():
        pod.ended()
    assert run.hosts("worker") == run.hosts("server") == ["train-0", "train-1", "train-2"]
    run.assert_as_one_process()


def test_a_pod_that_is_evicted_or_lost_is_replaced_and_no_step_is_replayed(job, run):
    def replace(index):
        joins = len(run.events("join"))
        job.start(index, UNTIL_STOPPED)
        run.until(lambda: len(run.events("join")) == joins + 2, "its worker and its server have joined")
        run.goes_on()

    job.start_all(UNTIL_STOPPED)
    run.goes_on()
    job.pods[1].signal(signal.SIGTERM)
    job.pods[1].ended(130)  # After status 0, the Job would count this index as complete.
    replace(1)
    job.hosts[2].lose()
    replace(2)  # It comes while the coordinator still counts on the pod before it.
    job.stop()
    assert [each["replayed_steps"] for each in run.events("takeover")] == [0, 0]
    assert run.hosts("worker") == run.hosts("server") == ["train-0", "train-1", "train-2"]
    run.assert_as_one_process()


def test_the_loss_of_the_first_pod_costs_only_the_steps_since_the_last_checkpoint(job, run):
    job.start_all(UNTIL_STOPPED)
    run.goes_on()
    first = job.hosts[0]
    first.unplug()
    job.pods[0].freeze()  # Shared storage keeps a lost machine's lock for a while.
    for index in INDEXES[1:]:
        job.pods[index].ended(1)
    for index in INDEXES:
        job.start(index, UNTIL_STOPPED)
    run.until(lambda: all("Waiting for train-0.train" in pod.said for pod in job.pods.values()), "the name is stale")
    job.publish(0)
    run.until(lambda: "Waiting for the job before" in job.pods[0].said, "it finds the folder locked")
    first.close()
    run.resumes()
    job.stop()
    run.assert_as_one_process()


def test_pods_that_outlive_the_first_container_join_its_successor(job, run):
    """Under `restartPolicy: OnFailure`, or a service manager, the first command comes back at the same address."""
    job.start_all(UNTIL_STOPPED)
    run.goes_on()
    job.pods[0].signal(signal.SIGKILL)
    job.pods[0].process.wait(DEADLINE_S)
    job.start_container(0, UNTIL_STOPPED)
    run.resumes()
    job.stop()
    run.assert_as_one_process()
