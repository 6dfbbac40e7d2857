"""A job that runs until it is told to stop, for tests that disturb it from outside."""

import os
import signal
import subprocess
from contextlib import suppress

from support import COMMAND, DEADLINE_S, is_running, json_lines, members, wait_until


class Running:
    def __init__(self, run, *job, before=(), env=None):
        self.run, self.pids, self._guests = run, set(), []
        self._errors = run.with_name(f"{run.name}-errors")
        arguments = [*before, *COMMAND, "train", *job, "--threads", 1, "--steps", 10**9, "--out", run]
        with self._errors.open("w") as errors:
            self.launcher = subprocess.Popen(list(map(str, arguments)), stderr=errors, process_group=0, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (self.launcher, *self._guests):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def until(self, condition, what):
        def met():
            assert self.launcher.poll() is None, self._errors.read_text()
            return condition()

        return wait_until(met, what)

    def events(self, kind):
        path = self.run / "events.jsonl"
        return [each for each in json_lines(path) if each["event"] == kind] if path.exists() else []

    def members(self):
        self.pids |= {each["pid"] for each in members(self.run).values()}
        return members(self.run)

    def goes_on(self):
        """Wait for a checkpoint that is begun from now on."""
        count = len(self.events("checkpoint"))
        self.until(lambda: len(self.events("checkpoint")) > count + 1, "it trains")

    def has(self, *member):
        return self.until(lambda: self.members().get(member), f"it has a {member}")

    def lose(self, role, index, how=signal.SIGKILL):
        """Return the takeover. A frozen member is woken after it."""
        pid, count = self.has(role, index)["pid"], len(self.events("takeover"))
        os.kill(pid, how)
        takeover = self.until(lambda: self.events("takeover")[count:], f"{role} {index} is taken over")[0]
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)
        self.until(lambda: not is_running(pid), "the lost process has ended")
        assert (takeover["role"], takeover["index"]) == (role, index)
        return takeover

    def release(self, role, index):
        os.kill(pid := self.has(role, index)["pid"], signal.SIGTERM)
        self.until(lambda: not is_running(pid), f"{role} {index} has left")
        assert self.until(lambda: [each for each in self.events("leave") if each["pid"] == pid], "it is on record")

    def join(self, role):
        self._guests.append(subprocess.Popen([*COMMAND, "cluster", "join", self.run, "--role", role], process_group=0))
        return self._guests[-1]

    def stop(self):
        """Return the step at which it has saved."""
        self.members()
        self.launcher.terminate()
        assert self.launcher.wait(DEADLINE_S) == 130, self._errors.read_text()
        assert "Traceback" not in self._errors.read_text()
        wait_until(lambda: not any(map(is_running, self.pids)), "no process is left")
        return self.events("stop")[-1]["step"]
