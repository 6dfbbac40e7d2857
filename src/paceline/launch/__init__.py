"""Starting a job's processes: on this machine, on Ray, or from a scheduler's variables."""
