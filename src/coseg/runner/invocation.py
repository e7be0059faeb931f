"""The `Invocation`: what the Snakefile records in `work/config.json` for the scan and the report.

The stored keys are named after the fields, and rules select those of `RunContext` with `declare_settings`.
Loading an invocation imports pydantic, so other jobs use `coseg.store.plan.load_input_directories`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coseg.config import PER_CALL_KEYS, Config
from coseg.core.classes import ClassMapping
from coseg.io import paths
from coseg.io.files import hash_json, load_json, load_optional_json
from coseg.runner.invalidation import RuleDependencies
from coseg.store.plan import InputDirectories, ScanRequest


@dataclass(frozen=True)
class RunContext:
    """What is known before the scan: the config, and signatures of the code, the weights and a model."""

    config: Config  # `photos` is always set, to the demo's directory if the user gave none
    code_signature: str
    extraction_signature: str
    feature_networks: list[str]
    # Stat signatures, or None without a `weights` directory.
    feature_weights_signatures: list[str] | None
    sam_weights_signature: str | None
    plugins: list[dict[str, str]]
    # Of the model that is applied, or None.
    model_sha256: str | None
    model_detects_instances: bool | None
    model_classes: ClassMapping | None

    @property
    def image_directory(self) -> Path:
        assert self.config.photos
        return self.config.photos

    @property
    def persistent_settings(self) -> dict[str, Any]:
        """The config as JSON types, without the settings that apply to one call only."""
        return {key: value for key, value in self.config.to_json().items() if key not in PER_CALL_KEYS}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> RunContext:
        model_classes = content["model_classes"]
        return cls(
            config=Config.model_validate({key: content[key] for key in Config.model_fields}),
            code_signature=content["code_signature"],
            extraction_signature=content["extraction_signature"],
            feature_networks=content["feature_networks"],
            feature_weights_signatures=content["feature_weights_signatures"],
            sam_weights_signature=content["sam_weights_signature"],
            plugins=content["plugins"],
            model_sha256=content["model_sha256"],
            model_detects_instances=content["model_detects_instances"],
            model_classes=ClassMapping.from_json(model_classes) if model_classes else None,
        )

    def to_json(self) -> dict[str, Any]:
        return self.config.to_json() | {
            "persistent_settings_sha256": hash_json(self.persistent_settings),
            "code_signature": self.code_signature,
            "extraction_signature": self.extraction_signature,
            "feature_networks": self.feature_networks,
            "feature_weights_signatures": self.feature_weights_signatures,
            "sam_weights_signature": self.sam_weights_signature,
            "detects_instances": self.config.detects_instances,
            "plugins": self.plugins,
            "model_sha256": self.model_sha256,
            "model_detects_instances": self.model_detects_instances,
            "model_classes": self.model_classes.to_json() if self.model_classes else None,
        }


@dataclass(frozen=True)
class Invocation:
    """One call of Snakemake, as its main process records it for the jobs."""

    context: RunContext
    request: ScanRequest
    rules: list[RuleDependencies]
    start_time: float  # also identifies the call

    @property
    def input_directories(self) -> InputDirectories:
        return InputDirectories(self.context.image_directory, self.context.config.cache)

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Invocation:
        return cls(
            context=RunContext.from_json(content["context"]),
            request=ScanRequest.from_json(content["request"]),
            rules=list(map(RuleDependencies.from_json, content["rules"])),
            start_time=content["start_time"],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "input_directories": self.input_directories.to_json(),
            "context": self.context.to_json(),
            "request": self.request.to_json(),
            "rules": [rule.to_json() for rule in self.rules],
            "start_time": self.start_time,
        }


def load_invocation(output_directory: Path) -> Invocation:
    return Invocation.from_json(load_json(output_directory / paths.INVOCATION))


def load_start_time(output_directory: Path) -> float | None:
    """Return the start time of the last invocation, or None if it is missing or has an older format."""
    return (load_optional_json(output_directory / paths.INVOCATION) or {}).get("start_time")
