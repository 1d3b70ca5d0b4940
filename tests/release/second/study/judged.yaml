extends: base.yaml
evaluate:
  frontier: {temperatures: [0.05, 0.3, 1.0, 3.0]}
cadence: {variance_batches: 2, sample_texts: 1}
sweep:
  space:
    train.lr: [0.02, 0.04, 0.03]
  seeds: [0]
  rank: generative-perplexity
