task: pretrain
data:
  train: /srv/example/shard-000.tar.gz
  val: /srv/example/shard-000.tar.gz
  holdout: 0
  fraction: 1.0
  image_size:
  - 16
  - 16
  bands:
  - 1
  - 2
  - 3
  target_bands: null
  display_bands:
  - 1
  - 2
  - 3
  mean:
  - 0.5370997
  - 0.5809695
  - 0.009803922
  std:
  - 0.2494201
  - 0.2432821
  - 0.006697353
  nodata: null
  file_bands: 3
  band_names: null
  dtype: uint8
  masked: false
  windows: false
  group_bands: true
  labels: null
  label_field: null
  classes: null
  crop_scale:
  - 0.3
  - 1.0
  flip: true
  turns: false
  eval_crop: 1.0
  max_unreadable: 0.2
  lanes: 1
  window: 0
  cache_dir: null
  cache_gb: 50.0
  workers: 0
model:
  init: null
  patch_size: 4
  width: 8
  depth: 1
  heads: 2
  class_token: true
  positions: sincos
  dropout: 0.0
  drop_path: 0.0
  norm_eps: 1.0e-06
  pool: cls
objective:
  name: mae
  mask_ratio: 0.6
  mask_block: null
  predict_ratio: null
  error: squared
  norm_pix: true
  decoder:
    width: 8
    depth: 1
    heads: 2
optim:
  name: adamw
  base_lr: 0.05
  betas:
  - 0.9
  - 0.95
  muon_iterations: 5
  weight_decay: 0.05
  warmup: 0.05
  clip: null
  max_skipped: 25
train:
  batch_size: 8
  micro_batch_size: 128
  epochs: 800.0
  steps: 10
  precision: fp32
  compile: false
  activation_checkpointing: false
  deterministic: false
  seed: 0
probe:
  rates:
  - 0.3
  - 1.0
  - 3.0
  - 10.0
  - 30.0
  whiten: true
  neighbours: 20
  knn_samples: 200000
  online: false
  online_samples: 5000
finetune:
  layer_decay: 0.65
  smoothing: 0.1
  rand_augment: rand-m9-mstd0.5-inc1
  mixup: 0.8
  cutmix: 1.0
  erasing: 0.25
run:
  dir: /srv/example/run
  log_every: 1
  eval_every: 8
  max_minutes: null
  stall_minutes: 15.0
checkpoint:
  every_steps: 4
  every_minutes: 15.0
  keep: 9
  buffer_gb: 8.0
wandb:
  mode: disabled
  project: mae
  entity: null
  name: null
  log_weights: false
