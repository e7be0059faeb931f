"""Initial label maps (seeds), from annotations, saliency, diversity ranking or an inset rectangle."""
