"""Features that are extracted from one image, independently of the others."""
