# A minute or two on a CPU, on photographs that scikit-image ships.
task: pretrain
data:
  train: demo:train
  val: demo:val
  image_size: 48
  crop_scale: [0.3, 1.0]
  eval_crop: 1.0
model: {patch_size: 6, width: 96, depth: 2, heads: 4}
objective:
  mask_ratio: 0.6
  norm_pix: false
  decoder: {width: 64, depth: 1, heads: 4}
optim:
  base_lr: 4.0e-2
  clip: 1.0
train:
  batch_size: 32
  steps: 1500
  compile: false
run: {log_every: 25, eval_every: 300}
