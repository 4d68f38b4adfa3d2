# accelerate launch --config_file launch/one-gpu.yaml train.py CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
