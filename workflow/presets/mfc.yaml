# Kim & Xing, On Multiple Foreground Cosegmentation (2012).
superpixels: { count: 400, side: 384 }
features: { kinds: [sift_words] }
seeding: { method: diversity }
auction:
  rounds: 2
  models: # the paper's α is the weight of gmm, and 1 − α that of spm
    - { use: gmm, weight: 0.7 }
    - { use: spm, weight: 0.3 }
    - { use: backdrop, weight: 0.25 }
  bundles: true
  beam: 10
  boundary_cost: 0.1
  rarity_cost: 0.12
outlines: { rounds: 0, descriptor: colour }
groups: { within: colour, between: colour }
objects: { find: false }
