# The whole pipeline sized for two cores, with our fast recipe and not the paper's.
version: 1

data:
  train: builtin:python-docs
  hold_out: 0.05
  tokenizer: bpe:2048
  length: 64

model: {width: 128, blocks: 2, heads: 4, time_width: 32, dropout: 0, mixing: 5}

objective: {training_loss: cross-entropy}

# So short a run gains more from many small steps than from few large ones.
train:
  steps: 2000
  batch: 16
  lr: 0.012
  warmup: 30
  betas: [0.9, 0.99]
  ema: 0.95
  optimizer: {kind: muon, scale: 0.05}
  schedule: wsd

# The paper's five rounds of DCD, in miniature, and moment matching, which gives the model to sample from.
distill:
  rounds: 5
  steps: 15
  batch: 16
  lr: 3.0e-4
  warmup: 10
  ema: 0.9
  delta: 0.015625
  also:
    moment-matching:
      steps: 300
      lr: 5.0e-3
      ema: 0.97
      optimizer: {kind: muon, scale: 0.1, momentum: 0.5}
      schedule: wsd

# The judge of the samples is an autoregressive model of the same text, so nothing is downloaded.
evaluate: {draws: 2, sample_steps: [4, 8, 32], samples: 24, judge: "builtin:ar", judge_steps: 200}

cadence: {log_every: 20, checkpoint_every: 400, validate_every: 400, validation_rows: 256}

# At this size a second worker costs more than it brings.
resources: {workers: 1}
