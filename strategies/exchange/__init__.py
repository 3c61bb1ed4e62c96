"""Input dist, the lookup in this rank's shards, and output dist, for each kind of sharding."""
