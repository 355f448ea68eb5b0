# A Slurm array with a task for each job. One that is pre-empted or times out is queued again,
# and goes on from its checkpoint.
defaults:
  - submitit_slurm

name: graphtrain
cpus_per_task: 2
mem_gb: 8
timeout_min: 240
max_num_timeout: 10
