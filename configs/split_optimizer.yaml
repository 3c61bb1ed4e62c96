# Row-wise Adagrad for the tables, AdamW for the dense layers, and a warm-up for both. It names no data,
# so it runs on the synthetic log, or beside another --config.
model:
  table_optimizer:
    class_path: lightning_rec.optim.RowWiseAdagrad
    init_args: {lr: 0.05, eps: 0.001}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 0.003}
  lr_scheduler:
    class_path: torch.optim.lr_scheduler.LinearLR
    init_args: {start_factor: 0.1, total_iters: 50}
