"""Scoring and comparing runs, and a demo set to score."""
