"""Mask refinement by graph cut, with terms from neighbouring images (Meng, Cai & Li)."""
