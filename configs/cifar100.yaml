# A small MAE for CIFAR-100. docs/evaluation.md has what its encoder scores.
task: pretrain
data:
  image_size: 56
  crop_scale: [0.6, 1.0]
  eval_crop: 1.0
model: {patch_size: 7, width: 256, depth: 2, heads: 8}
objective:
  mask_ratio: 0.75
  norm_pix: false
  decoder: {width: 128, depth: 2, heads: 8}
optim:
  base_lr: 1.2e-2  # 1.5e-3 at this batch size
train:
  batch_size: 32
  epochs: 50
run: {log_every: 50, eval_every: 1250}
