"""Growing hash tables and the optimiser rules that step them."""
