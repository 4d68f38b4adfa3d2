# The paper's fine-tuning for ViT-B, which reaches 83.6% on ImageNet.
# For ViT-L: train.epochs=50 optim.base_lr=1e-3 optim.warmup=0.1 finetune.layer_decay=0.75 model.drop_path=0.2; ViT-H: 0.3.
task: finetune
data: {crop_scale: [0.08, 1.0]}
model: {pool: mean, positions: learned, drop_path: 0.1}
optim: {name: adamw, base_lr: 5.0e-4, betas: [0.9, 0.999], weight_decay: 0.05, warmup: 0.05}
finetune: {layer_decay: 0.65, smoothing: 0.1, rand_augment: rand-m9-mstd0.5-inc1, mixup: 0.8, cutmix: 1.0, erasing: 0.25}
train: {batch_size: 1024, micro_batch_size: 64, epochs: 100}
