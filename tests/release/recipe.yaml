# The run in store/ is paused at step 6. Its text is gone, as a user's may be.
version: 1
name: paused
data: {train: corpus.txt, tokenizer: "bpe:270", length: 12, hold_out: 0.1}
model: {width: 8, blocks: 1, heads: 2, time_width: 2, dropout: 0}
objective:
  curriculum: {steps: 8, schedule: log-linear, tau: 0.01, final_tau: 0.001}
train: {steps: 12, batch: 7, lr: 0.01, warmup: 3, ema: 0.9}
distill: {rounds: 1, steps: 2, batch: 5, lr: 0.003, warmup: 0, delta: 0.125}
evaluate: {sample_steps: [2], samples: 2, judge: null}
cadence: {log_every: 1, checkpoint_every: 6, validate_every: 6}
resources: {workers: 1, compile: none, device: cpu}
