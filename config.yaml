# Every setting, with its default. A preset in workflow/presets changes some; --config and --set change more.
# An output folder remembers the settings of its last run until they are given again.

photos: null # the folder of photos; null runs the demo
out: results # the output folder
labels: null # label files or folders; null keeps the output folder's last ones, and none drops them
examples: null # like labels, but they mark only some objects, and all else in their photos is unknown
shapeless: auto # what a label file without shapes says of its photo: empty, unlabelled or auto
edits: [] # LabelMe exports from other output folders, to take as corrections; `labels` may name them too
model: null # a saved model to apply, in place of learning from the photos
repeats: null # the provenance.json whose class ids and corrections a new output folder starts from
allow_missing: false # go on even if most of the output folder's earlier photos are missing
reset: false # forget the settings that the output folder remembers from its last run
preset: default # default, mfc or multigroup
k: auto # the number of foregrounds, or auto; labels fix it
detail: auto # fine adds SAM's proposals and outlines, and fast does without; auto is fine with labels
min_score: auto # leave out objects that score less, from 0 to 1; auto is 0.4 for a trained detector, else 0
min_area: 0 # leave out objects with fewer pixels
seed: 0 # for every random choice
weights: null # a folder with the networks' files; null downloads them once
cache: null # a folder that shares superpixels and features between runs
export: [] # more formats, beside the output folder's last ones: yolo, labelme; none turns those off
shard_size: 128 # the most photos in one job
working_side: 512 # larger photos are processed with their long side reduced to this many pixels

superpixels:
  count: 300 # the approximate number of segments per photo
  compactness: 10.0 # higher gives squarer segments
  side: 256 # they are computed with the photo's long side reduced to this many pixels
  rho: 5 # segments within this many working pixels are adjacent

features:
  kinds: [dino] # the feature types: dino, sift_words, dense_sift
  patches: 768 # the approximate number of backbone patches per photo

seeding:
  method: saliency # without labels: saliency, diversity or rectangle
  max_k: 12 # the most foregrounds that `k: auto` chooses
  sample: 192 # the most photos that seeding and fitting learn from, besides as many labelled ones

auction:
  rounds: auto # the most rounds of fitting and assignment; auto is 2 with labels or examples, else 1; 0 skips them
  models: # the foreground models, whose values are mixed by weight
    - { use: linear, weight: 1.0, options: {} }
  bundles: false # true auctions bundles of segments, as Kim & Xing do; false gives each its best label
  beam: 6 # the beam width D
  boundary_cost: 0.07 # the cost of a bundle's boundary through flat colour
  rarity_cost: 0.0 # the cost of a foreground in a photo of which other foregrounds win far more

groups:
  by: folders # folders, complexity or none
  easy: null # the folder that helps the others; null chooses the simplest
  links: null # who helps whom, as [{helper: a, helps: b, by: sift}]; null lets the easy group help the rest
  within: patches # what neighbours in one group pass on: colour, sift or patches
  between: patches # the same for a link that does not say; complexity groups use `within`
  drop_noise: false # empty the photos whose foreground does not recur in another group

outlines:
  rounds: 3 # rounds of neighbour search and graph cut; 0 keeps the auction's segments
  neighbours: 3 # nearest foregrounds that help each one, from each helping group
  descriptor: token # what the region distance compares: colour, token or sift
  colour_model: histogram # the per-photo colour model: histogram or gmm
  colour_fits: 2 # its fits per round, initialised from the other terms; 0 fits the last mask
  smoothness: 20.0 # the cost of a boundary between equal pixels
  flat_boost: 6.0 # the multiple of that added where colour is flat, as in a clear sky
  cut_side: 176 # the whole photo is cut at this size, and then only its outlines at the working size
  draft_side: 128 # the long side in all rounds but the last; null runs them all at the working size
  evidence: 2.8 # the weight of the auction's scores
  interior: 3.0 # the multiple of those and of the neighbours' that is added away from outlines
  alpha: 1.0 # the weight of the photo's own term
  beta: 4.0 # the weight of neighbours in its group
  gamma: 1.0 # the weight of neighbours in other groups
  per_group: {} # other weights for some groups, as {complex: {gamma: 1.0}}

objects:
  find: true # detect instances; false takes the masks' connected components, as the papers do
  auction: true # false selects among overlapping proposals greedily
  partial_labels: auto # whether the labels mark only some objects of their photos: true, false or auto
