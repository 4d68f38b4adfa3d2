# The paper reports 85.9% fine-tuned top-1 on ImageNet after 1,600 epochs.
base: vit-b
model: {width: 1024, depth: 24, heads: 16}
train: {micro_batch_size: 64}
