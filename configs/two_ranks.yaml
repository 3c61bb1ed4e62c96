# Two ranks, with every table split by rows between them. It names no data, so it runs on the synthetic
# log, or beside another --config.
trainer:
  devices: 2
  strategy:
    class_path: lightning_rec.strategies.RecShardedStrategy
    init_args:
      sharding: row_wise
      pipeline: true
