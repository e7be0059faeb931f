# Meng, Cai & Li, On Multiple Image Group Cosegmentation (2014).
k: 1
features: { kinds: [dense_sift] }
seeding: { method: rectangle }
auction: { rounds: 0 }
groups: { within: colour, between: sift }
outlines:
  rounds: 4
  neighbours: 5
  descriptor: colour
  colour_model: gmm
  smoothness: 200.0
  colour_fits: 0
  flat_boost: 0.0
  cut_side: 128
  draft_side: null
  evidence: 4.0
  interior: 0.0
  alpha: 1.0
  beta: 2.0
  gamma: 2.0
objects: { find: false }
