extends: base.yaml
cadence: {validate_every: 2, variance_batches: 2, sample_texts: 1}
sweep:
  space:
    train.steps: [4, 6, 8]
  seeds: [0]
