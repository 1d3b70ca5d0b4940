extends: base.yaml
cadence: {validate_every: 4, variance_batches: 2, sample_texts: 1}
sweep:
  space:
    train.lr: [0.02, 0.001, 0.04]
  seeds: [0, 1]
  asha: {rungs: [4]}
