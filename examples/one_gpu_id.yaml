compute_environment: LOCAL_MACHINE
distributed_type: 'NO'
num_machines: 1
num_processes: 4
gpu_ids: '0'
mixed_precision: 'no'
use_cpu: false
