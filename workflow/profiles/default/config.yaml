# Snakemake reads this by itself, through the `profiles` link beside the Snakefile.
scheduler: greedy # the default's solver is slower to start, and fails on Apple silicon
nolock: true # the Snakefile takes a lock that the kernel releases after a crash
rerun-incomplete: true
show-failed-logs: true
# The default of ten jobs a second protects a cluster's scheduler, and only slows the local executor.
max-jobs-per-timespan: 1000/1s
rerun-triggers: mtime # the scan removes outdated artifacts; see coseg.runner.invalidation
# All but source-cache, which would be in the home directory, which may be read-only.
shared-fs-usage:
  - input-output
  - persistence
  - software-deployment
  - software-deployment-cache
  - sources
  - storage-local-copies
