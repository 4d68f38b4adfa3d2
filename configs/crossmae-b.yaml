# CrossMAE (arXiv 2401.14391). It reports 83.5% fine-tuned top-1 on ImageNet after 800 epochs.
base: vit-b
objective:
  name: crossmae
  predict_ratio: 0.25
  decoder: {depth: 12}
