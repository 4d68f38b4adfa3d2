# SimMIM (arXiv 2111.09886). It reports 83.8% on ImageNet after 800 epochs, with a relative position bias that we lack.
base: vit-b
data: {crop_scale: [0.67, 1.0]}
model: {drop_path: 0.1}
objective: {name: simmim, mask_ratio: 0.6, mask_block: 32, error: absolute, norm_pix: false}
optim: {base_lr: 5.0e-5, betas: [0.9, 0.999], clip: 5, warmup: 0.0125}  # 1e-4 for 512 images; 10 of 800 epochs
train: {batch_size: 2048, micro_batch_size: 64}
