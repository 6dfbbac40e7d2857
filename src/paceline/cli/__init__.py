"""The `paceline` command: thin commands, progress and error display."""
