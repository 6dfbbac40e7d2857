"""Roles as processes: the launcher, the coordinator and its members."""
