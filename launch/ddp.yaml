# Every GPU of this machine; --num_processes N takes fewer.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
