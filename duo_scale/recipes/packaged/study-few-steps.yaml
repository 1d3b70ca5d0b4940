# Moment matching against DCD and SDTT, at two sizes and with three seeds. Give the text with --data.
# Each distiller gets about the same processor time. docs/distillation.md says how its settings were chosen.
version: 1

data: {hold_out: 0.05, tokenizer: "bpe:2048", length: 64}

model: {width: 128, blocks: 3, heads: 4, time_width: 32, dropout: 0, mixing: 5}

objective: {training_loss: cross-entropy}

train:
  steps: 2500
  batch: 32
  lr: 0.012
  warmup: 30
  betas: [0.9, 0.99]
  ema: 0.95
  optimizer: {kind: muon, scale: 0.05}
  schedule: wsd

distill:
  rounds: 5
  steps: 240
  batch: 32
  lr: 1.0e-3
  warmup: 10
  betas: [0.9, 0.99]
  ema: 0.9
  optimizer: {kind: muon, scale: 0.1}
  schedule: wsd
  delta: 0.015625
  also:
    moment-matching:
      steps: 600
      lr: 5.0e-3
      ema: 0.97
      optimizer: {kind: muon, scale: 0.1, momentum: 0.5}
      schedule: wsd

evaluate:
  draws: 2
  sample_steps: [1, 2, 4, 8, 64]
  samples: 200
  judge: "builtin:ar"
  judge_steps: 4000
  frontier: {temperatures: [0.3, 0.5, 0.8, 1.0, 1.3, 1.6]}
  metrics: [gradient-moment, mauve, pooled-entropy, distinct-ngrams]

variations:
  s1: {seed: 1}
  s2: {seed: 2}
  mdlm-s0: &mdlm {objective: {kind: mdlm}}
  mdlm-s1: {<<: *mdlm, seed: 1}
  mdlm-s2: {<<: *mdlm, seed: 2}
  small-s0: &small {model: {width: 64, blocks: 2}}
  small-s1: {<<: *small, seed: 1}
  small-s2: {<<: *small, seed: 2}
  small-mdlm-s0: {<<: [*small, *mdlm]}
  small-mdlm-s1: {<<: [*small, *mdlm], seed: 1}
  small-mdlm-s2: {<<: [*small, *mdlm], seed: 2}

cadence: {log_every: 50, checkpoint_every: 1250, validate_every: 1250, validation_rows: 256, keep: 1}

resources: {workers: 1}
