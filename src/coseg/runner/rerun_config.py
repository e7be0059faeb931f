"""The settings that persist in an output directory, so that a rerun changes only those that it names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coseg.config import (
    PER_CALL_KEYS,
    Config,
    ensure_list,
    extract_run_settings,
    flatten_settings,
    list_annotation_sources,
    merge_settings,
    resolve_config,
)
from coseg.core.settings import Method
from coseg.errors import CosegError
from coseg.formats.discovery import is_labelme_export, list_label_files
from coseg.formats.results.filenames import LABELME
from coseg.io import files, paths
from coseg.store.applied_model import is_model_copy, select_applied_model
from coseg.store.provenance import load_previous_run
from coseg.store.saved_model import read_model_description
from coseg.store.state import relocate_paths

NONE_VALUE = "none"  # for --labels, --examples and --export, clears the stored value


def configure_run(overrides: Mapping[str, Any]) -> Config:
    """Return the config of a run: `overrides` over the settings stored in its output directory."""
    labels, formats = ensure_list(overrides.get("labels")), ensure_list(overrides.get("export"))
    examples = ensure_list(overrides.get("examples"))
    explicit = {
        **overrides,
        "labels": [source for source in labels if str(source) != NONE_VALUE],
        "examples": [source for source in examples if str(source) != NONE_VALUE],
        "export": [name for name in formats if name != NONE_VALUE],
    }
    call_config = resolve_config(
        {
            key: explicit[key]
            for key in (*PER_CALL_KEYS, "out", "photos", "labels", "examples", "model")
            if key in explicit
        }
    )
    stored = load_settings(call_config.out, call_config.photos)
    if call_config.model and stored and not stored.get("model"):
        raise CosegError(f"{call_config.out} holds a run and its model; apply a model into another folder")
    inherited = {} if call_config.reset else dict(stored)
    if (stored_model := inherited.pop("model", None)) and "model" not in overrides:
        model = select_applied_model(call_config.out, Path(stored_model))
        try:
            if overrides.get("k", "auto") != "auto":
                raise CosegError(f"a model is applied with its own classes, so leave out -k {overrides['k']}")
            return configure_run({**overrides, "model": model})
        except CosegError as error:
            raise CosegError(
                f"{error}; {call_config.out} applies the model {stored_model}, "
                "and --reset makes it learn instead"
            ) from None
    if call_config.model or stored_model:  # the method is the model's, and not the user's
        inherited = {key: value for key, value in inherited.items() if key not in Method.__annotations__}
    if "weights" not in overrides and (weights := inherited.get("weights")) and not Path(weights).is_dir():
        raise CosegError(
            f"the last run's weights {weights} are missing; give their new path with `coseg run -o "
            f"{call_config.out} --weights DIR`, or download them with `--set weights=null`"
        )
    if NONE_VALUE not in formats:
        explicit["export"] = sorted({*map(str, explicit["export"]), *inherited.get("export", ())})
    if call_config.model:
        return _configure_apply(call_config, merge_settings(inherited, explicit))

    sources, exports = _split_sources(call_config.labels, call_config.out)
    inherited_sources = list(map(Path, ensure_list(inherited.get("labels"))))
    if sources and sources != inherited_sources:
        inherited.pop("k", None)  # labels fix K
    if not sources and NONE_VALUE not in map(str, labels) and (exports or not call_config.repeats):
        sources = _split_sources(
            _check_sources(inherited_sources, call_config.out, "labels"), call_config.out
        )[0]
    example_sources = _check_example_sources(call_config.examples, call_config.out)
    inherited_examples = list(map(Path, ensure_list(inherited.get("examples"))))
    if example_sources and example_sources != inherited_examples:
        inherited.pop("k", None)
    if not examples and not call_config.repeats:
        example_sources = _check_sources(inherited_examples, call_config.out, "examples")
    explicit |= {"labels": sources, "examples": example_sources, "edits": [*call_config.edits, *exports]}
    try:
        return resolve_config(merge_settings(inherited, explicit))
    except CosegError as error:
        resolve_config(explicit)  # an error in the command itself takes precedence
        raise CosegError(
            f"{error}; {call_config.out} remembers the settings of its last run, and --reset forgets them"
        ) from None


def configure_rerun(output_directory: Path) -> Config:
    """Return the config of the last run that was started in `output_directory`."""
    if not load_settings(output_directory):
        raise CosegError(f"{output_directory} does not hold a finished run")
    return configure_run({"out": output_directory})


def load_settings(output_directory: Path, image_directory: Path | None = None) -> dict[str, Any]:
    """Return the stored settings that differ from their preset's, or nothing for a new directory."""
    provenance = load_previous_run(output_directory, relocate=False)
    if not (stored := files.load_optional_json(output_directory / paths.SETTINGS)):
        if not provenance:
            return {}
        stored = _subtract_preset(extract_run_settings(provenance))
    return relocate_paths(stored, output_directory, (provenance or {}).get("inputs", {}), image_directory)


def save_settings(output_directory: Path, settings: Mapping[str, Any]) -> None:
    """Store a run's `settings`, once its inputs have been validated."""
    stored = _subtract_preset(settings)
    if settings["model"] and is_model_copy(output_directory, Path(settings["model"])):
        stored["model"] = load_settings(output_directory).get("model", settings["model"])
    files.save_json(output_directory / paths.SETTINGS, stored, durable=True)


def _subtract_preset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Values that are not stored follow the preset, so that `--preset` can change them later."""
    is_labelled = bool(list_annotation_sources(settings))
    preset = resolve_config({"preset": settings["preset"]}, labelled=is_labelled).to_json()
    return _subtract_defaults(settings, preset) | {"out": settings["out"], "preset": settings["preset"]}


def _subtract_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    difference = {}
    for key, value in values.items():
        default = defaults.get(key)
        if isinstance(value, Mapping) and isinstance(default, Mapping):
            value, default = _subtract_defaults(value, default), {}
        if value != default:
            difference[key] = value
    return difference


def _split_sources(sources: list[Path], output_directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sources that hold labels, and those that hold coseg's exports. One may hold both."""
    label_sources, export_sources = [], []
    for resolved, source in {source.resolve(): source for source in sources}.items():
        if not source.exists():
            raise CosegError(f"the labels {source} do not exist")
        if resolved.is_relative_to(output_directory.resolve() / LABELME):
            export_flags = {True}
        else:
            export_flags = {
                is_labelme_export(file) for file in list_label_files(source) if file.suffix.lower() == ".json"
            }
        label_sources += [source] * (export_flags != {True})
        export_sources += [source] * (True in export_flags)
    return label_sources, export_sources


def _check_example_sources(sources: list[Path], output_directory: Path) -> list[Path]:
    """Return `sources` without duplicates."""
    distinct_sources = {source.resolve(): source for source in sources}
    for resolved, source in distinct_sources.items():
        if not source.exists():
            raise CosegError(f"the examples {source} do not exist")
        if resolved.is_relative_to(output_directory.resolve() / LABELME):
            raise CosegError(f"the run would write over {source}; give a copy of those files as --examples")
    return list(distinct_sources.values())


def _check_sources(sources: list[Path], output_directory: Path, option: str) -> list[Path]:
    """Return the stored `sources` of `option`, which is "labels" or "examples", if they still exist."""
    # A run of schema 1 named its own exports as labels.
    sources = [source for source in sources if not source.is_relative_to(output_directory / LABELME)]
    for source in sources:
        if not source.exists():
            raise CosegError(
                f"the last run's {option} {source} are missing; give their new path with --{option}, "
                f"or go on without them with --{option} none"
            )
    return sources


def _configure_apply(call_config: Config, settings: Mapping[str, Any]) -> Config:
    assert call_config.model
    if call_config.annotation_sources:
        option = "labels" if call_config.labels else "examples"
        raise CosegError(f"a model is applied as it is, and takes no {option}")
    description = read_model_description(call_config.model)
    method = flatten_settings(resolve_config(description.method).method)
    if conflicts := [
        key for key, value in flatten_settings(settings).items() if method.get(key, value) != value
    ]:
        raise CosegError(f"a model is applied with its own settings, so leave out '{conflicts[0]}'")
    return resolve_config(merge_settings(settings, description.method, {"model": description.directory}))
