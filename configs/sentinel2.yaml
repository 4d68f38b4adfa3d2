# Sentinel-2 and its like: all bands at full depth. Sizes and rates are SatMAE's (arXiv 2207.08051).
base: vit-b
data:
  image_size: 96
  turns: true
  eval_crop: 1.0
model: {patch_size: 8}
objective: {norm_pix: false}
optim: {base_lr: 1.0e-4}
train: {batch_size: 256, epochs: 200}
