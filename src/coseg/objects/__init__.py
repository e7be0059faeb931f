"""The stages of instance detection, interactive segmentation, and the geometry of instance masks."""
