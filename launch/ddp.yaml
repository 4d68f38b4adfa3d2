# accelerate launch --config_file launch/ddp.yaml --num_processes 8 train.py CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
