"""The table of the workflow's stages.

A stage's name is that of its Snakemake rule, its script and its log. The Snakefile, the jobs, the progress
bars and the code signatures all look names up here, so a rule that is renamed in one place fails at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from coseg.core.install_paths import PIPELINE_DIRECTORY

SCRIPT_DIRECTORY = PIPELINE_DIRECTORY / "workflow/scripts"


@dataclass(frozen=True)
class Stage:
    name: str
    progress_label: str | None = None  # `{}` stands for the round; None for a stage without a bar

    @property
    def script(self) -> Path:
        return SCRIPT_DIRECTORY / f"{self.name}.py"


NETWORK_STAGE = Stage("build_network", "Downloading weights")
SUPERPIXEL_STAGE = Stage("compute_superpixels", "Superpixels")
FEATURE_STAGE = Stage("extract_features", "Features")
REPORT_STAGE = Stage("write_report")

# In the order of the rules.
STAGES = (
    Stage("scan_inputs", "Reading photos"),
    NETWORK_STAGE,
    SUPERPIXEL_STAGE,
    FEATURE_STAGE,
    Stage("segment_prompts"),
    Stage("find_seeds"),
    Stage("fit_models"),
    Stage("assign_segments", "Auction, round {}"),
    Stage("group_images"),
    Stage("find_neighbours"),
    Stage("refine_masks", "Outlines, round {}"),
    Stage("index_images", "Indexing objects"),
    Stage("fit_localiser"),
    Stage("select_proposals", "Choosing objects"),
    Stage("fit_classifier"),
    Stage("classify_instances"),
    Stage("split_regions", "Outlining objects"),
    Stage("apply_model", "Applying the model"),
    Stage("find_noise_and_neighbours"),
    Stage("assign_class_ids"),
    Stage("save_model"),
    Stage("export_results", "Writing results"),
    REPORT_STAGE,
)
_STAGES_BY_NAME = {stage.name: stage for stage in STAGES}


class UnknownStageError(LookupError):
    """The rules or the scripts disagree with `STAGES`. This is a bug, and not the user's error."""


def get_stage(name: str) -> Stage:
    if name not in _STAGES_BY_NAME:
        raise UnknownStageError(f"unknown stage {name!r}; expected one of {', '.join(_STAGES_BY_NAME)}")
    return _STAGES_BY_NAME[name]


def check_rule_names(rule_names: Iterable[str]) -> None:
    """Raise UnknownStageError unless `rule_names` are the names of `STAGES`, in the same order."""
    actual, expected = list(rule_names), list(_STAGES_BY_NAME)
    if actual != expected:
        raise UnknownStageError(f"the rules are {actual}, but {__name__}.STAGES lists {expected}")
