"""The parameter server: shards of the model, the servers that hold them, and the workers' clients."""
