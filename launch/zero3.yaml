# Ranks share out the optimizer's state, the gradients and the weights.
#   accelerate launch --config_file launch/zero3.yaml --num_processes 8 train.py CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard  # one launcher on each machine, as for DDP
