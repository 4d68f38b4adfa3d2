# A toy for many-band imagery, quick on a CPU. On unit noise its loss cannot fall below 1.
task: pretrain
data: {image_size: 64, turns: true, eval_crop: 1.0}
model: {patch_size: 16, width: 128, depth: 2, heads: 4}
objective: {name: simmim, mask_ratio: 0.5, error: squared, norm_pix: false}
optim: {base_lr: 1.6e-2, clip: 1.0}
train: {batch_size: 16, steps: 1000, compile: false}
run: {eval_every: 250}
