"""Readers for images and labels, and writers for results and data sets."""
