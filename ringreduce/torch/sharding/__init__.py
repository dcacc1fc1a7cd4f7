"""shard=True: each rank keeps the state of a share of the parameters, and updates only those."""
