"""pytest's `--quick` option, which `make quick` uses.

It skips a test at the moment that the test, or one of its fixtures, starts a process. Starting processes takes most of
the suite's time, and this way a new test needs no marker to be sorted correctly.
"""

import sys
import threading

import pytest

_STARTS_A_PROCESS = frozenset({"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"})


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Skip every test that starts a process.")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.register(ProcessSkipper())


class ProcessSkipper:
    def __init__(self):
        self._in_test = False
        sys.addaudithook(self._audit)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self):
        return (yield from self._watching())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        return (yield from self._watching())

    def _watching(self):
        self._in_test = True
        try:
            return (yield)
        finally:
            self._in_test = False

    def _audit(self, event, _arguments):
        # pytest would not see a skip that is raised on another thread.
        if event in _STARTS_A_PROCESS and self._in_test and threading.current_thread() is threading.main_thread():
            pytest.skip("it starts a process, so only `make test` runs it")
