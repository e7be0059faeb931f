"""Run the workflow in an output directory: the launcher, the stages, invalidation and the fork server."""
