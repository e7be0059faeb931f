"""The grouping of images, and the detection of noise images (Meng, Cai & Li)."""
