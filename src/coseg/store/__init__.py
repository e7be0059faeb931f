"""coseg's own files: artifacts, corrections, the class registry, saved models, weights and migrations."""
