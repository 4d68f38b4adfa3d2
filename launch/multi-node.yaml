# On each machine, with --num_processes counting all machines' GPUs:
#   accelerate launch --config_file launch/multi-node.yaml --num_machines 2 --num_processes 16 \
#     --machine_rank RANK --main_process_ip FIRST_MACHINE train.py CONFIG
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
