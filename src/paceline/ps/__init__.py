"""The parameter server: who holds what, the synchronous step, and its client."""
