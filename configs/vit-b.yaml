# The paper's recipe (arXiv 2111.06377). It reports 83.6% fine-tuned top-1 on ImageNet after 1,600 epochs.
task: pretrain
data:
  image_size: 224
  crop_scale: [0.2, 1.0]
model: {patch_size: 16, width: 768, depth: 12, heads: 12}
objective:
  name: mae
  mask_ratio: 0.75
  norm_pix: true
  decoder: {width: 512, depth: 8, heads: 16}
optim:
  name: adamw
  base_lr: 1.5e-4
  betas: [0.9, 0.95]
  weight_decay: 0.05
  warmup: 0.05  # 40 of 800 epochs
train:
  batch_size: 4096
  micro_batch_size: 128
  epochs: 800
