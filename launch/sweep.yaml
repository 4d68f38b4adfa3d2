# Set data.train below. Then: wandb sweep launch/sweep.yaml, and on each GPU: wandb agent SWEEP_ID
# Each trial gets its own folder within run.dir.
project: mae
program: train.py
method: bayes
metric: {name: val/loss, goal: minimize}
parameters:
  data.train: {value: data/cifar100/train}
  train.epochs: {value: 5}
  optim.base_lr: {distribution: log_uniform_values, min: 0.002, max: 0.05}
  optim.weight_decay: {values: [0.01, 0.05, 0.2]}
command: ["${env}", "${interpreter}", "${program}", cifar100, run.dir=runs/sweep, "${args_no_hyphens}"]
