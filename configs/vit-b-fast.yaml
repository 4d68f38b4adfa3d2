# ViT-B with the changes that pay on cifar100-fast, at half of vit-b's work for each image.
# Its ImageNet accuracy has not been measured, and neither its rate nor its length has been tuned.
base: vit-b
model: {position_temperature: 100, pool: mean}
objective:
  name: crossmae
  predict_ratio: 0.25
  summary: 0.3
  decoder: {depth: 4, heads: 8, locality: 2, zero_head: true}
optim:
  name: muon
  whitening: 0.6
  cooldown: 0.6
