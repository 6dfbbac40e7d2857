"""What the jobs that read rows from files have in common."""
