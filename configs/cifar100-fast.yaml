# The cifar100 encoder, trained to the same loss in a fraction of the time. docs/performance.md has each change's gain.
base: cifar100
model: {zero_init: true}
objective:
  name: crossmae
  norm_pix: true
  decoder: {depth: 1, locality: 3.5}
optim:
  name: muon
  base_lr: 4.0e-2  # 1e-2 at this batch size
  muon_iterations: 4
train:
  batch_size: 64
  epochs: 5
  compile: false  # it would take longer than it saves
run: {log_every: 25, eval_every: 625}
