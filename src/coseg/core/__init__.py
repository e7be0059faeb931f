"""Data structures, and basic operations on boxes, masks and images. No file access, and no stage logic."""
