"""A real Ray, with each node on a host of its own. Its GPUs are only numbers that it hands out."""

import json
import secrets

_PORT = 6379
# The object store is small, and a dead node is noticed a little after paceline has noticed it, as with the defaults.
_NODE = ["--object-store-memory", 80 << 20, "--disable-usage-stats"]
_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000, "health_check_timeout_ms": 2000}


class Ray:
    def __init__(self, site, cpus, gpus=0):
        # Without this file in its home, a head asks cloud metadata addresses where it runs.
        (site.home / "ray_bootstrap_config.yaml").write_text("{}")
        site.env |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_worker_prestart": "0"}
        site.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        self.site, self.head = site, site.add("head")
        head = ["--head", "--port", _PORT, "--include-dashboard=false", "--system-config", json.dumps(_CHECKS)]
        self._start(self.head, cpus, gpus, *head).ended()
        site.env["RAY_ADDRESS"] = f"{self.head.address}:{_PORT}"

    def add(self, *names, cpus, gpus=0):
        joining = ["--address", self.site.env["RAY_ADDRESS"]]
        for command in [self._start(self.site.add(name), cpus, gpus, *joining) for name in names]:
            command.ended()

    def _start(self, host, cpus, gpus, *options):
        resources = ["--num-cpus", cpus, "--num-gpus", gpus]
        return host.start("ray", "start", "--node-ip-address", host.address, *resources, *_NODE, *options)
