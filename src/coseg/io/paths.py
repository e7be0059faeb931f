"""The paths in an output directory, relative to it, except those of each image's results."""

DEMO = "demo"
PROVENANCE = "provenance.json"
REPORT = "report.html"
TABLES = ("annotations.json", "objects.parquet", "photos.csv")
SCORES = "scores.json"
MODEL = "model"
CORRECTIONS = "corrections"
CLASS_EDITS = "corrections/classes.json"
IMAGE_CORRECTIONS = "corrections/photos"
SUPERSEDED = "corrections/superseded"

# Persistent state, which no run can compute again.
STATE = ".coseg-state"
SETTINGS = f"{STATE}/settings.json"
PREVIOUS_PROVENANCE = f"{STATE}/earlier.json"  # the last finished run's provenance, during an update
CLASS_REGISTRY = f"{STATE}/classes.json"
PUBLISHED_MANIFEST = f"{STATE}/photos.parquet"  # the manifest of the last finished run
CHECKSUMS = f"{STATE}/published"
LISTING = f"{STATE}/published/listing.json"
ANNOTATION_HISTORY = f"{STATE}/annotations.json"
APPLIED_MODEL = f"{STATE}/model"
PENDING_UPDATE = f"{STATE}/pending-update.json"  # exists while the results are of two runs
PENDING_CLASS_COMMAND = f"{STATE}/pending-class-command.json"  # exists until `coseg classes` has finished

# Caches, which may be deleted.
WORK = "work"
SNAKEMAKE_CONFIG = "work/request.json"  # the launcher's config file for Snakemake
INVOCATION = "work/config.json"
STAGE_HASHES = "work/stages.json"
IMAGE_HASHES = "work/hashes.npz"
MEMO = "work/detection/index/{shard}/{key}.npz"  # beside the index, so that both are removed together
REVIEW_TRAINING_CACHE = "work/review"  # training data of the images accepted since the last run
DAMAGE_MARKER = "work/damaged"  # exists from when a damaged file is noticed until the scan has removed it

# The rules' outputs.
PLAN = "work/plan.json"
MANIFEST = "work/manifest.parquet"
LABELS = "work/labels.npz"
RASTERISED_CORRECTIONS = "work/corrected.npz"
SHARD = "work/shards/{shard}.npz"
NETWORK = "work/networks/{network}.npz"
SUPERPIXELS = "work/superpixels/{shard}.npz"
FEATURES = "work/features/{shard}.npz"
PROMPT_MASKS = "work/prompt_masks.npz"
SEEDS = "work/seeds.npz"
CONVERGENCE = "work/auction/{round}/convergence.json"
MODELS = "work/auction/{round}/models.npz"
ASSIGNMENTS = "work/auction/{round}/assigned/{shard}.npz"
PREDICTIONS = "work/predicted/{shard}.npz"
GROUPS = "work/groups"
NEIGHBOURS = "work/outlines/{round}/neighbours"
REFINED_MASKS = "work/outlines/{round}/cut/{shard}.npz"
INDEX = "work/detection/index/{shard}.npz"
LOCALISER = "work/detection/localiser.npz"
SELECTED_PROPOSALS = "work/detection/selected/{shard}.npz"
CLASSIFIER = "work/detection/classifier.npz"
CLASSIFIED_INSTANCES = "work/detection/classified/{shard}.npz"
SPLIT_INSTANCES = "work/detection/split/{shard}.npz"
ANNOTATION_REPORT = "work/detection/annotation_report.json"
NOISE_AND_NEIGHBOURS = "work/noise_and_neighbours"
CLASS_MAPPING = "work/class_mapping.json"
MODEL_RECORD = "work/model.json"
EXPORT_RECORD = "work/exported/{shard}.npz"
SUMMARY = "work/summary.json"
SHARD_SUFFIX = "/{shard}.npz"  # appended to a rule's output that is a directory

LOGS = "logs"
PROGRESS = "logs/progress.txt"
SNAKEMAKE_LOG = "logs/snakemake.log"

# Artifacts of earlier versions that no rule writes any more.
OBSOLETE_ARTIFACTS = (
    *("work/backbone.onnx", "work/backbone.json", "work/groups.json", f"{CHECKSUMS}/listing"),
    *("work/pointed.npz", "work/conclusion", "work/naming.json", "work/objects"),
)


def format_round(pattern: str, round_number: int) -> str:
    return pattern.replace("{round}", str(round_number))


def get_estimates_path(auction_rounds: int, refinement_rounds: int) -> str:
    """Return the path of the mask estimates after these rounds, or "" if both counts are 0.

    For the auction, that is its last convergence record, which names the best round.
    """
    if refinement_rounds:
        return format_round(REFINED_MASKS, refinement_rounds)
    return format_round(CONVERGENCE, auction_rounds + 1) if auction_rounds else ""
