# The cifar100 encoder, many times sooner. docs/performance.md has the figures, and what each change gains.
base: cifar100
model: {position_temperature: 30, pool: mean}
objective:
  name: crossmae
  norm_pix: true
  predict_ratio: 0.625
  summary: 0.3
  decoder: {locality: 3, zero_head: true}
optim:
  name: muon
  base_lr: 4.8e-2  # 1.2e-2 at this batch size
  muon_iterations: 4
  whitening: 0.6
  weight_decay: 0.5
  cooldown: 0.6
train:
  batch_size: 64
  epochs: 1
  compile: false  # on a short run it takes longer than it saves
run: {log_every: 25, eval_every: 625}
