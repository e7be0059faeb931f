"""The files that a run publishes in its output directory."""
