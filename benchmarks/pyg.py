"""PyTorch Geometric as a peer, with its compiled sampler."""

import shutil
import subprocess

from harness import HERE

# As the paceline command sets its own allocator. Without this the peer spends half its time in page faults.
_ALLOCATOR = ["env", f"MALLOC_MMAP_THRESHOLD_={1 << 30}", f"MALLOC_TRIM_THRESHOLD_={1 << 32}"]


def peer(script, *arguments):
    """Return the command that runs a script of `peers`. The sampler, pyg-lib, comes from conda-forge."""
    home = HERE.parent / ".peers" / "pyg"
    if not (home / "bin/python").exists():
        if not shutil.which("micromamba"):
            raise SystemExit("PyTorch Geometric's sampler is installed with micromamba, which is not on the PATH.")
        packages = ["python=3.11", "pyg-lib=*=cpu*", "pytorch_geometric"]
        subprocess.run(["micromamba", "create", "-yq", "-p", home, "-c", "conda-forge", *packages], check=True)
    return [*_ALLOCATOR, home / "bin/python", HERE / "peers" / script, *arguments]
