# The paper's largest model: 632 million encoder parameters and 256 patches an image.
base: vit-b
model: {patch_size: 14, width: 1280, depth: 32, heads: 16}
train: {micro_batch_size: 32}
