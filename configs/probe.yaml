# The paper's linear probe, with attentive probes and k-NN beside it. It reports 67.8% for ViT-B on ImageNet.
task: probe
data: {crop_scale: [0.08, 1.0]}
optim: {name: lars, base_lr: 0.1, weight_decay: 0, warmup: 0.111}  # 10 of 90 epochs
train: {batch_size: 16384, micro_batch_size: 512, epochs: 90}
run: {eval_every: 400}
