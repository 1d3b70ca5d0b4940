extends: base.yaml
cadence: {variance_batches: 2, sample_texts: 1}
sweep:
  search: optuna
  points: 4
  space:
    train.lr: {log_uniform: [0.001, 0.05]}
  seeds: [0]
