# coseg run PHOTOS -o OUT -- --profile slurm
# Add your site's account and partition with --default-resources slurm_account=... slurm_partition=...
executor: slurm
jobs: 200
latency-wait: 60
# Rounds of small jobs would otherwise spend most of their time waiting for the next status check.
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5
