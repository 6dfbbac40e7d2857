"""Installs the faults that `faults.injected` has planned. Python imports this file whenever its folder is on the path.

The hook lives among the tests, so that an installed paceline has no way to be told to run other code.
"""

import sys

if "paceline.launch.fork_server" in sys.orig_argv:
    import faults

    faults.install_planned()
