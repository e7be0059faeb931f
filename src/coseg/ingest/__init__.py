"""Read what the user brings: images, labels and corrections."""
