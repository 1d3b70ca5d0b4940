# Our recipe, not the paper's: its data and size, in a fifth of its steps. The gain is unmeasured at this size,
# and the rate is a guess. `duo-scale sweep sweep-fast` measures both.
extends: owt

model: {mixing: 5}

objective: {training_loss: cross-entropy, curriculum: null}

train: {steps: 200000, lr: 1.0e-3, betas: [0.9, 0.99], weight_decay: 0.05, ema: 0.999, optimizer: muon, schedule: wsd}

# Moment matching beside DCD, with the budget and the rate of one of its rounds. That too is a guess at this size.
distill: {also: moment-matching}
