# Criteo's click logs: no header, tabs, a label, 13 counts and 26 hashed categories. Gzipped days work too.
#   lightning-rec fit --config configs/criteo.yaml --data.path train.txt
data:
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
  label: label
  numeric: [I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13]
  delimiter: "\t"
  batch_size: 2048
  max_table_rows: 1000000
model:
  hidden: [256, 64]
  cross_rank: 64
  table_eps: 0.002  # for batches eight times the default
trainer:
  max_epochs: 1
