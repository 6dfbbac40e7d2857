"""The job that every cluster runs, and its folder as a test watches it."""

from support import assert_same_bits, json_lines, members, state, train, wait_until

JOB = ["--hidden", "24,16", "--embedding-dim", "4", "--batch", "100", "--epochs", "1", "--exact"]
# It runs until it is stopped, and saves after each epoch of 11 steps. Its workers mostly sleep, to spare the cores.
ENDLESS = [*JOB, "--steps", str(10**9), "--set", "keep_epochs=2", "--set", "heartbeat_timeout=5"]


def slowed(workers):
    return ["--slowdown", ",".join(["10"] * workers)]


class Watched:
    def __init__(self, path, rows):
        self.path, self._rows = path, rows
        self.check = lambda: None  # It fails the test once there is no point in waiting.

    def until(self, condition, what):
        return wait_until(lambda: condition() or self.check(), what)

    def events(self, kind=None):
        path = self.path / "events.jsonl"
        return [each for each in json_lines(path) if kind in (None, each["event"])] if path.exists() else []

    def members(self):
        return members(self.path)

    def hosts(self, role):
        return sorted(each["host"] for (kind, _), each in self.members().items() if kind == role)

    def goes_on(self):
        """Wait for a checkpoint that is begun from now on."""
        count = len(self.events("checkpoint"))
        self.until(lambda: len(self.events("checkpoint")) > count + 1, "it trains")

    def resumes(self, times=1):
        """Wait until it trains again, and check that it has gone back no further than its last checkpoint."""
        resume = self.until(lambda: self.events("resume")[times - 1 :], "it is resumed")[0]
        before = self.events()[: self.events().index(resume)]
        assert resume["step"] >= max(each["step"] for each in before if each["event"] == "checkpoint")
        self.goes_on()
        return resume["step"]

    def assert_as_one_process(self):
        length = {"steps": stops[-1]["step"], "keep_epochs": 1} if (stops := self.events("stop")) else {}
        train(self._rows, alone := self.path.with_name("alone"), exact=True, **length)
        assert_same_bits(state(self.path), state(alone))
