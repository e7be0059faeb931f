"""Atomic files, archives, hashes, and the layout of an output directory."""
