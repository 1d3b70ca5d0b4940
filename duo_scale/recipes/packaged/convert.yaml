# Turns a pretrained causal model into block-wise uniform diffusion, and distils it:
#   duo-scale reproduce convert --set model.source=openai-community/gpt2 --data my-text.txt
# The tokenizer is that model's. docs/converting.md has the settings for more text, and for LoRA.
version: 1

data: {hold_out: 0.05, length: 128}

model: {kind: hf}

objective: {kind: udlm, training_loss: cross-entropy, block: 4}

train: {steps: 2000, batch: 8, lr: 2.0e-4, warmup: 20, betas: [0.9, 0.99], ema: 0.95, schedule: wsd}

distill: {kind: moment-matching, steps: 300, batch: 4, lr: 5.0e-5, warmup: 10, ema: 0.9, schedule: wsd}

# These steps are for each block.
evaluate: {draws: 2, sample_steps: [1, 2, 4], samples: 32}

cadence: {log_every: 20, checkpoint_every: 250, validate_every: 250, validation_rows: 128, keep: 1}
