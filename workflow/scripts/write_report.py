"""Write the tables, the provenance and the report."""

from coseg.runner.job import run_stage
from coseg.runner.reporting import publish_report

if __name__ == "__main__":
    run_stage(publish_report)
