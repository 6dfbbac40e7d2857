"""Hosts for real cluster managers. Each has its own network, name, process ids and /run, and all share the disk.

Their only link is a bridge among themselves, and they look names up in one file. So nothing can reach another machine.
"""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
from support import DEADLINE_S, ROOT

from paceline.machine import cache_folder
from paceline.transport import keys

# The shell stays as process 1, where it reaps orphans. When it ends, the kernel kills every process of the host.
_BOOT = """set -e
hostname "$1"
mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm; mkdir /run/tmp
mount --bind "$2/$1.hosts" /etc/hosts; mount --bind "$2/nsswitch.conf" /etc/nsswitch.conf
mount --bind /dev/null /etc/resolv.conf
ip link set lo up
echo ready; read never"""


class Command:
    """A process on a host. Its output goes to files, so that no pipe can fill."""

    def __init__(self, words, files, **options):
        self._output, self._errors = files.with_suffix(".out"), files.with_suffix(".err")
        with self._output.open("w") as output, self._errors.open("w") as errors:
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, **options)

    @property
    def output(self):
        return self._output.read_text()

    @property
    def said(self):
        return self.output + self._errors.read_text()

    @property
    def is_running(self):
        return self.process.poll() is None

    def ended(self, status=0):
        assert self.process.wait(DEADLINE_S) == status, self.said
        return self

    def signal(self, number):
        self._past_wrappers().send_signal(number)

    def freeze(self):
        for process in [command := self._past_wrappers(), *command.children(recursive=True)]:
            process.suspend()

    def _past_wrappers(self):
        process = psutil.Process(self.process.pid)
        while process.name() in ("nsenter", "unshare"):
            (process,) = process.children()
        return process


class Host:
    def __init__(self, site, name, address):
        self.site, self.name, self.address, self._commands = site, name, address, []
        namespaces = ["unshare", "--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        boot = [*namespaces, "bash", "-c", _BOOT, "bash", name, site.folder]
        self._holder = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        said = self._holder.stdout.readline()
        assert said == b"ready\n", f"Cannot make a host: {said}. Run this as root, with iproute2 installed."
        (self.init,) = psutil.Process(self._holder.pid).children()

    def start(self, *words, env=None):
        enter = ["nsenter", "--target", self.init.pid, "--net", "--uts", "--mount", "--pid", f"--wd={self.site.folder}"]
        files = self.site.folder / "commands" / f"{next(self.site.numbers)}-{self.name}"
        self._commands.append(Command(list(map(str, [*enter, *words])), files, env=self.site.env | (env or {})))
        return self._commands[-1]

    def process(self, pid):
        """Return the process that has this id on this host."""
        namespace = os.readlink(f"/proc/{self.init.pid}/ns/pid")
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                ids = re.search("NSpid:(.*)", Path(f"/proc/{process.pid}/status").read_text())[1].split()
                if int(ids[-1]) == pid and os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                    return process
        raise LookupError(f"{self.name} has no process {pid}.")

    def run(self, *words, status=0, env=None):
        return self.start(*words, env=env).ended(status)

    def unplug(self):
        self.run("ip", "link", "set", "wire", "down")

    def lose(self):
        """Cut the power. The link goes first, so that no peer is told that its connections have closed."""
        self.unplug()
        self.close()

    def close(self):
        if self._holder.returncode is None:
            self.init.send_signal(signal.SIGKILL)
            for command in self._commands:  # nsenter stops itself with a child that is stopped, and must reap it.
                command.process.send_signal(signal.SIGCONT)
            self._holder.communicate(timeout=DEADLINE_S)
            for command in self._commands:
                command.process.wait(DEADLINE_S)


class Site:
    """Hosts on one switch, with one home folder that holds the keys."""

    def __init__(self, folder, held):
        self.folder, self.home, self.numbers, self.hosts = folder, folder / "home", count(), {}
        self._held, self._addresses, self._names, self._own_names = held, count(1), {}, {}
        (folder / "commands").mkdir()
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        keys.create(self.home / ".config/paceline/keys")
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": str(self.home),
            "TMPDIR": "/run/tmp",
            "XDG_CACHE_HOME": str(cache_folder().parent),  # The kernels are compiled only once.
            "LANG": "C.UTF-8",
        } | {name: value for name, value in os.environ.items() if name.startswith(("OPENBLAS_", "NUMBA_"))}
        self._switch = self._boot("switch", "")
        self._switch.run("sh", "-c", "ip link add wire type bridge && ip link set wire up")

    def add(self, name, own_name_is_loopback=False):
        """Boot a host with a new address. Debian's installer makes a host's own name resolve to loopback."""
        number = next(self._addresses)
        self._own_names[name] = f"127.0.1.1 {name}\n" * own_name_is_loopback
        host = self.hosts[name] = self._boot(name, f"10.9.0.{number}")
        link = f"link add port{number} type veth peer name wire netns {host.init.pid}"
        for words in (link, f"link set port{number} master wire up"):
            enter = ["nsenter", "--net", "--target", str(self._switch.init.pid)]
            subprocess.run([*enter, "ip", *words.split()], check=True, timeout=DEADLINE_S)
        host.run("sh", "-c", f"ip addr add {host.address}/24 dev wire && ip link set wire up")
        self.publish(name, host.address)
        return host

    def publish(self, name, address):
        """Make a name resolve to an address on every host."""
        self._names[name] = address
        for each in self.hosts:
            self._write_names(each)

    def _boot(self, name, address):
        self._write_names(name)
        host = Host(self, name, address)
        self._held.callback(host.close)
        return host

    def _write_names(self, host):
        lines = "".join(f"{address} {name}\n" for name, address in self._names.items())
        with open(os.open(self.folder / f"{host}.hosts", os.O_WRONLY | os.O_CREAT, 0o644), "w") as file:
            # In place, since the file is mounted; and never empty on the way, since a host may be reading it.
            file.write(f"127.0.0.1 localhost\n{self._own_names.get(host, '')}{lines}")
            file.truncate()


@contextmanager
def site_in(folder):
    with ExitStack() as held:
        yield Site(folder, held)


def example(name):
    return ROOT / "examples" / name
