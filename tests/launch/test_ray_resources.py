"""What a worker reserves on Ray. No Ray is started."""

import pytest

from paceline.errors import InputError
from paceline.launch.ray_resources import RayNode, cpu_share, gpu_share


def nodes(*sizes):
    return [RayNode(str(number), "", cpus, gpus) for number, (cpus, gpus) in enumerate(sizes)]


@pytest.mark.parametrize(
    ("cluster", "workers", "gpus", "most", "expected"),
    [
        (nodes((4, 0), (4, 0), (4, 0)), 4, 0, 3, 2),  # Three each would fit the total, but not the nodes.
        (nodes((0, 0), (64, 0), (64, 0)), 2, 0, 64, 64),
        (nodes((64, 0)), 2, 0, 4, 4),
        (nodes((1, 0), (1, 0)), 3, 0, 1, 0.5),
        (nodes((64, 0), (4, 4)), 4, 1, 8, 1),  # Only the CPUs beside the GPUs count.
        (nodes((0, 0)), 2, 0, 2, 0),
    ],
)
def test_every_worker_fits_on_a_node(cluster, workers, gpus, most, expected):
    assert cpu_share(cluster, workers, gpus, most) == expected


@pytest.mark.parametrize(("workers", "expected"), [(1, 1), (3, 1), (4, 0.5), (6, 0.5), (7, 0.3333)])
def test_workers_share_gpus_only_if_there_are_too_few(workers, expected):
    assert gpu_share(nodes((8, 2), (8, 1), (8, 0)), workers) == expected


def test_a_cluster_without_the_gpu_that_is_needed_is_refused():
    with pytest.raises(InputError, match=r"Ray has none.*--device cpu"):
        gpu_share(nodes((8, 0)), 2)
