# The whole pipeline at laptop size, on text that Python ships.
version: 1

data:
  train: builtin:python-docs
  hold_out: 0.05
  tokenizer: bpe:512
  length: 32

model: {width: 96, blocks: 2, heads: 4, time_width: 32, dropout: 0}

objective:
  curriculum:
    steps: 300
    tau: 0.001
    window: {alpha: [0.05, 0.95]}

train: {steps: 800, batch: 64, lr: 4.0e-3, warmup: 40, betas: [0.9, 0.99], ema: 0.99}

distill: {rounds: 5, steps: 20, batch: 64, lr: 3.0e-4, warmup: 10, ema: 0.9, delta: 0.015625}

evaluate: {draws: 4, sample_steps: [4, 8, 16, 32], samples: 32}

cadence: {log_every: 10, checkpoint_every: 100, validate_every: 100, validation_rows: 1024}

resources: {micro_batch: 32}
