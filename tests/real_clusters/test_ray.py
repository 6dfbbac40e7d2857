"""Jobs on a real Ray of several nodes."""

import json
import signal
from pathlib import Path

import pytest
from hosts import site_in
from ray_cluster import Ray
from support import is_running
from watching import ENDLESS, JOB, slowed

pytestmark = pytest.mark.clusters

HERE = Path(__file__).parent


@pytest.fixture
def start(rows, run):
    def start(ray, *options):
        job = ray.head.start("paceline", "train", "ctr", rows, "--on", "ray", *options, "--out", run.path)

        def check():
            assert job.is_running, job.said

        run.check = check
        return job

    return start


def process_of(site, member):
    return site.hosts[member["host"]].process(member["pid"])


def gpu_of(site, member):
    return member["host"], process_of(site, member).environ().get("CUDA_VISIBLE_DEVICES")


def stop(job, run):
    job.signal(signal.SIGTERM)
    job.ended(130)
    run.assert_as_one_process()


def test_a_job_on_three_nodes_outlives_one_and_uses_one_that_is_added(site, start, run):
    ray = Ray(site, cpus=2)
    ray.add("node1", "node2", cpus=2)
    job = start(ray, *ENDLESS, "--workers", 3, *slowed(3))
    run.goes_on()
    assert run.hosts("worker") == run.hosts("server") == ["head", "node1", "node2"]
    assert "threads 2" in job.said
    site.hosts["node2"].lose()
    run.until(lambda: len(run.events("takeover")) == 2, "its worker and its server are taken over")
    run.until(lambda: len(run.hosts("server")) == 3, "the server is replaced")
    run.goes_on()
    assert run.hosts("worker") == ["head", "node1"]  # No CPU is free, so the new worker waits.
    ray.add("node3", cpus=2)
    run.until(lambda: run.hosts("worker") == ["head", "node1", "node3"], "the new node has a worker")
    run.goes_on()
    stop(job, run)
    assert [each["replayed_steps"] for each in run.events("takeover")] == [0, 0]


def test_a_submitted_job_fits_its_workers_to_the_nodes(site, rows, run):
    """Two workers fit the six CPUs with three each only if they could be split between nodes."""
    ray = Ray(site, cpus=0)
    ray.add("node1", cpus=4)
    ray.add("node2", cpus=2)
    train = ["paceline", "train", "ctr", rows, *JOB, "--on", "ray", "--workers", 2, "--threads", 3, "--out", run.path]
    assert "Trained 11 steps" in ray.head.run("python", HERE / "submit_to_ray.py", *train).output
    assert "head" not in run.hosts("worker") + run.hosts("server")
    run.assert_as_one_process()


@pytest.mark.parametrize("listens", [False, True])
def test_a_job_that_starts_on_one_node_uses_another_only_if_it_listens_there(site, start, run, listens):
    ray = Ray(site, cpus=1)
    job = start(ray, *ENDLESS, "--workers", 1, "--servers", 2, *slowed(1), *["--listen", ray.head.address] * listens)
    run.goes_on()
    ray.add("node1", cpus=4)
    for role in ("worker", "server"):
        process_of(site, member := run.members()[role, 0]).kill()
        run.until(lambda role=role, old=member: run.members().get((role, 0), old) != old, "it is replaced")
        run.goes_on()
    assert run.hosts("server") == ["head", "node1" if listens else "head"]
    stop(job, run)


@pytest.fixture(scope="module")
def two_gpus(tmp_path_factory):
    with site_in(tmp_path_factory.mktemp("ray")) as site:
        ray = Ray(site, cpus=1, gpus=1)
        ray.add("node1", cpus=1, gpus=1)
        yield ray


def test_a_frozen_worker_gives_its_gpu_to_its_replacement(two_gpus, start, run):
    ray, site = two_gpus, two_gpus.site
    job = start(ray, *ENDLESS, "--workers", 2, "--servers", 1, *slowed(2))
    run.goes_on()
    for depth in (0, 2):  # The worker alone, and then with its fork server and Ray's own process.
        member = run.members()["worker", 1]
        gpu, frozen = gpu_of(site, member), process_of(site, member)
        assert gpu[1] == "0"
        for process in [frozen, *frozen.parents()[:depth]]:
            process.suspend()
        run.until(lambda old=member: run.members().get(("worker", 1), old) != old, "it is replaced")
        assert gpu_of(site, run.members()["worker", 1]) == gpu
        run.until(lambda old=frozen: not is_running(old.pid), "it has let go of the GPU's memory")
        run.goes_on()
    stop(job, run)


def test_federated_workers_share_the_gpus_evenly(two_gpus, run):
    pool = two_gpus.head.start("python", HERE / "federated_pool.py", 4, run.path)
    run.until(lambda: pool.output.endswith("\n") or not pool.is_running, "the workers have started")
    assert pool.is_running, pool.said
    gpus = sorted(gpu_of(two_gpus.site, worker) for worker in json.loads(pool.output))
    pool.signal(signal.SIGKILL)
    assert gpus == [("head", "0")] * 2 + [("node1", "0")] * 2
