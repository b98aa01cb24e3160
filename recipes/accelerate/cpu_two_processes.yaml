# Two processes on the CPU, to try a distributed recipe without GPUs.
# accelerate starts several processes only through its multi-GPU launcher, hence the type. Where there are GPUs too,
# also give the training command --use_cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
mixed_precision: "no"
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
