"""A real Slurm: its controller on one host, where jobs are also submitted, and a daemon on each node."""

import secrets
import shutil

from support import wait_until

NODES = "node1", "node2", "node3"  # The third is a spare, which is down until a test boots it.

# Each node claims four CPUs, whatever this machine has. The short times only make Slurm react sooner.
_CONFIG = """
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=cred_expire=5
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdTimeout=15
MessageTimeout=5
KillWait=60
NodeName=node[1-3] CPUs=4
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm:
    """`slurm.run("srun", ...)` runs one of Slurm's commands in the site's folder, and `start` does not wait for it."""

    def __init__(self, site):
        assert shutil.which("slurmctld", path=site.env["PATH"]), "Slurm is not installed. Run: make test-clusters"
        self.site, self._key = site, site.folder / "munge.key"
        self._key.write_bytes(secrets.token_bytes(128))
        self._key.chmod(0o600)
        self._login = login = site.add("login")
        self.run, self.start = login.run, login.start
        (config := site.folder / "slurm.conf").write_text(_CONFIG.format(login=login.address))
        site.env |= {"SLURM_CONF": str(config), "SLURM_CPU_BIND": "none"}  # No task can be bound to a claimed CPU.
        self.nodes = {name: site.add(name, own_name_is_loopback=True) for name in NODES}
        self._start_daemon(login, "slurmctld")
        self.boot(*NODES[:2])

    def boot(self, *names):
        for name in names:
            self._start_daemon(self.nodes[name], "slurmd")
        idle = ["sinfo", "--noheader", "--Node", "--responding", "--states=idle", "--format=%N"]
        wait_until(lambda: set(names) <= set(self.run(*idle).output.split()), f"{names} are idle")

    def submit(self, *words):
        return self.run("sbatch", "--parsable", *words).output.strip()

    def job(self, number):
        words = self.run("scontrol", "--oneliner", "show", "job", number).output.split()
        return dict(each.split("=", 1) for each in words if "=" in each)

    def ended(self, number):
        def fields():
            job = self.job(number)
            return job["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT") and job

        return wait_until(fields, f"job {number} has ended")

    def _start_daemon(self, host, daemon):
        host.run("mkdir", "/run/munge", "/run/state", "/run/spool")
        files = ["--pid-file=/run/munged.pid", "--log-file=/run/munged.log", "--seed-file=/run/munged.seed"]
        host.run("munged", f"--key-file={self._key}", *files)
        host.start(daemon, "-D")
