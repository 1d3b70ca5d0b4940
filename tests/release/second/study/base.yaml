# The text, tokenizers and judge that these recipes name are in study.tar.xz.
version: 1
data: {train: text.txt, tokenizer: tokenizer.json, length: 12, hold_out: 0.2}
model: {width: 8, blocks: 1, heads: 2, time_width: 2, dropout: 0.1}
train: {steps: 6, batch: 7, lr: 0.02, warmup: 2, ema: 0.5}
distill: {rounds: 2, steps: 4, batch: 5, lr: 0.02, warmup: 2, delta: 0.125, ema: 0.5}
evaluate: {sample_steps: [2], samples: 8, judge: ./judge}
cadence: {log_every: 1, checkpoint_every: 6, validate_every: 6, keep: 1}
resources: {workers: 1, compile: none, device: cpu, precision: float32}
