extends: finetune
init_from: teacher
data: {train: other.txt, hold_out: 0.2}
train: {steps: 6, batch: 7, warmup: 2}
cadence: {log_every: 1, keep: 1}
resources: {workers: 1, compile: none, device: cpu, precision: float32}
