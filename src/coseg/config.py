"""Layer the defaults, a preset and the user's settings, and check the result."""

import difflib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from coseg.core import settings
from coseg.core.install_paths import PIPELINE_DIRECTORY
from coseg.core.structures import MAX_CLASSES
from coseg.errors import CosegError
from coseg.features.backbones.specs import DINO, SAM, NetworkSpec
from coseg.io.files import check_schema

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Paths = Annotated[list[AbsolutePath], BeforeValidator(lambda value: ensure_list(value))]
# These apply to one call only: no output directory stores them, and no provenance repeats them.
PER_CALL_KEYS = ("edits", "repeats", "allow_missing", "reset")
ANNOTATION_KEYS = ("labels", "examples")  # the settings that name annotation files
# For the error messages of settings whose type does not explain itself.
EXPECTED_VALUES = {
    "k": f"auto or a whole number from 1 to {MAX_CLASSES}",
    "min_score": "auto or a number from 0 to 1",
    "min_area": "a whole number of pixels, 0 or more",
    "objects.partial_labels": "auto, true or false",
}
# The value in `features.kinds` that each seeding method, model, descriptor or transfer reads.
REQUIRED_FEATURES = {
    "saliency": DINO.name,
    "linear": DINO.name,
    "patches": DINO.name,
    "token": DINO.name,
    "spm": "sift_words",
    "sift": "dense_sift",
}


def ensure_list(value: object) -> list[Any]:
    """Return a setting that may be None, one value or several as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


class Config(BaseModel):
    """A run's settings. Each key is described in config.yaml."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    photos: AbsolutePath | None
    out: AbsolutePath
    labels: Paths
    examples: Paths
    shapeless: Literal["auto", "empty", "unlabelled"]
    edits: Paths
    model: AbsolutePath | None
    repeats: AbsolutePath | None
    allow_missing: bool
    reset: bool
    preset: str
    k: settings.ClassCount | Literal["auto"]
    detail: settings.Detail
    min_score: settings.MinScore
    min_area: settings.MinArea
    seed: int = Field(ge=0, lt=2**32)
    weights: AbsolutePath | None
    cache: AbsolutePath | None
    export: list[Literal["yolo", "labelme"]]
    shard_size: settings.PositiveCount
    working_side: int = Field(ge=32, le=4096)
    superpixels: settings.Superpixels
    features: settings.Features
    seeding: settings.Seeding
    auction: settings.Auction
    groups: settings.Groups
    outlines: settings.Outlines
    objects: settings.RunObjects

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if not self.auction["rounds"] and not self.outlines["rounds"]:
            raise ValueError("auction.rounds and outlines.rounds cannot both be 0")
        if not self.auction["rounds"] and self.seeding["method"] != "rectangle":
            raise ValueError(
                f"auction.rounds of 0 needs seeding.method to be rectangle, not {self.seeding['method']}"
            )
        if self.seeding["method"] == "rectangle" and self.k not in (1, "auto"):
            raise ValueError(f"the {self.preset} preset finds one foreground, so k must be 1, not {self.k}")
        if self.detail == "fine" and not self.detects_instances:
            raise ValueError("--detail fine needs the default preset's features, and objects.find")
        choices: list[str] = [self.seeding["method"], self.outlines["descriptor"]]
        if self.auction["rounds"]:
            choices += [model["use"] for model in self.auction["models"]]
        if self.outlines["rounds"]:
            choices += [self.groups["within"], self.groups["between"]]
            choices += [link.get("by", "") for link in self.groups["links"] or []]
        for choice in choices:
            if choice in REQUIRED_FEATURES and REQUIRED_FEATURES[choice] not in self.features["kinds"]:
                raise ValueError(f"'{choice}' needs {REQUIRED_FEATURES[choice]} in features.kinds")
        return self

    @property
    def annotation_sources(self) -> list[Path]:
        return [*self.labels, *self.examples]

    @property
    def has_partial_labels(self) -> bool:
        """Whether the user has said that the labels are examples. With `auto`, the detector decides."""
        return self.objects["partial_labels"] is True

    @property
    def detects_instances(self) -> bool:
        return self.objects["find"] and DINO.name in self.features["kinds"] and bool(self.auction["rounds"])

    @property
    def lacks_sam_weights(self) -> bool:
        """Whether `detail: auto` cannot use SAM because the `weights` directory has only the backbone."""
        may_use_sam = self.detects_instances and self.detail == "auto" and self.weights is not None
        return may_use_sam and not Path(self.weights or "", SAM.file_name).is_file()

    def list_detection_networks(self, is_supervised: bool) -> list[NetworkSpec]:
        """Return the networks for instance detection. `is_supervised`: from annotated instances."""
        uses_sam = self.detail == "fine" or (
            self.detail == "auto" and is_supervised and not self.lacks_sam_weights
        )
        return [DINO] * is_supervised + [SAM] * uses_sam if self.detects_instances else []

    def to_json(self) -> dict[str, Any]:
        """Return the settings as JSON types. `labels` and `examples` are lists only for several paths."""
        values = json.loads(json.dumps(self.model_dump(), default=str))
        return values | {
            key: values[key] if values[key][1:] else next(iter(values[key]), None) for key in ANNOTATION_KEYS
        }

    @property
    def method(self) -> settings.Method:
        return settings.select_method(self.model_dump())


def list_annotation_sources(values: Mapping[str, Any]) -> list[Any]:
    """Return the `labels` and then the `examples` of the settings `values`."""
    return [source for key in ANNOTATION_KEYS for source in ensure_list(values.get(key))]


def parse_min_score(value: object) -> settings.MinScore:
    return _parse_value("min_score", settings.MinScore, value)


def parse_min_area(value: object) -> int:
    return _parse_value("min_area", settings.MinArea, value)


def _parse_value(key: str, value_type: Any, value: object) -> Any:
    try:
        return TypeAdapter(value_type).validate_python(value)
    except ValidationError:
        raise CosegError(_describe_unexpected_value(key, value)) from None


def _describe_unexpected_value(key: str, value: object) -> str:
    return f"{key} must be {EXPECTED_VALUES[key]}, not {value!r}"


def merge_settings(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers`, of which later ones win. Mappings merge key by key, and lists are replaced whole."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            are_mappings = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge_settings(merged[key], value) if are_mappings else value
    return merged


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `values` by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_nested = isinstance(value, Mapping) and value
        flat |= flatten_settings(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def read_settings(path: Path) -> dict[str, Any]:
    """Read the settings in `path`: a YAML or JSON file, or a run's provenance.json."""
    try:
        content = path.read_bytes()
        # YAML misreads some JSON, such as 1e-05 and characters escaped as surrogate pairs.
        values = json.loads(content) if path.suffix.lower() == ".json" else yaml.safe_load(content)
    except OSError as error:
        raise CosegError(f"cannot read the config file {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise CosegError(f"cannot read the config file {path}: {' '.join(str(error).split())}") from None
    if not isinstance(values or {}, dict):
        raise CosegError(
            f"the config file {path} must hold `key: value` lines, not a {type(values).__name__}"
        )
    values = values or {}
    if "code_sha256" not in values:
        return values
    check_schema(values.get("schema"), path)
    return extract_run_settings(values) | {"repeats": path}


def extract_run_settings(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that repeat the run in `provenance`.

    Schema 1 had no instance detection, low-resolution rounds or interior prior, so those default to off.
    """
    return merge_settings(
        {"objects": {"find": False}, "outlines": {"draft_side": None, "interior": 0}}, provenance["config"]
    )


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` such as `a.b=1`, whose values are YAML, into nested settings."""
    layers = []
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not separator:
            raise CosegError(f"--set takes KEY=VALUE, not '{assignment}'")
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            raise CosegError(f"--set {key}: '{text}' is not a YAML value") from None
        for part in reversed(key.strip().split(".")):
            value = {part: value}
        layers.append(value)
    return merge_settings(*layers)


def resolve_config(overrides: Mapping[str, Any], labelled: bool = False) -> Config:
    """Validate `overrides`, layered over the chosen preset and the defaults.

    Set `labelled` if the run has labels or examples that `overrides` does not name.
    """
    defaults = read_settings(PIPELINE_DIRECTORY / "config.yaml")
    presets = {path.stem: path for path in sorted((PIPELINE_DIRECTORY / "workflow/presets").glob("*.yaml"))}
    preset = str(overrides.get("preset", defaults["preset"]))
    if preset not in presets:
        raise CosegError(f"unknown preset '{preset}'; choose from {', '.join(presets)}")
    values = merge_settings(defaults, read_settings(presets[preset]), overrides)
    if flatten_settings(values).get("auction.rounds") == "auto":
        # Without labels, a second round hardly ever raises the objective.
        round_count = 2 if labelled or list_annotation_sources(values) else 1
        values = merge_settings(values, {"auction": {"rounds": round_count}})
    try:
        return Config.model_validate(values)
    except ValidationError as validation_error:
        raise CosegError(
            _describe_validation_error(validation_error, [*flatten_settings(defaults), *defaults])
        ) from None


def _describe_validation_error(validation_error: ValidationError, known_keys: list[str]) -> str:
    error = validation_error.errors()[0]
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        close_matches = difflib.get_close_matches(key, known_keys, n=1)
        return f"unknown setting '{key}'" + (f"; did you mean '{close_matches[0]}'?" if close_matches else "")
    if not key:
        return error["msg"].removeprefix("Value error, ")
    for name in EXPECTED_VALUES:
        if f"{key}.".startswith(f"{name}."):  # for a union, the location ends in the member's type
            return _describe_unexpected_value(name, error["input"])
    return f"setting '{key}': {error['msg'].lower()} (got {error['input']!r})"
