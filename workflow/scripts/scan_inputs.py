"""Read the images, labels and corrections, form the shards, and remove outdated artifacts."""

from coseg.runner.job import run_stage
from coseg.runner.scanning import scan_inputs

if __name__ == "__main__":
    run_stage(scan_inputs)
