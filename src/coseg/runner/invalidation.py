"""Remove outdated or damaged artifacts, so that Snakemake has only to create the missing ones.

Snakemake's own checks miss changes behind a checkpoint. So the scan runs after any change, and derives
what is outdated from the rules: their order, the settings that each reads, and their outputs.
"""

import re
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from coseg.io import paths
from coseg.io.files import hash_json, load_optional_json, remove_path, save_json

SHARD_FILE_NAME = re.compile(r"([0-9a-f]{16})(\.(npz|log|json))?")  # or a directory
FILE_TRAILERS = {".json": b"}", ".parquet": b"PAR1"}  # the last bytes of a complete file, by suffix


@dataclass(frozen=True)
class RuleDependencies:
    """A change to one of a rule's settings invalidates it, and every later rule that is not independent."""

    name: str
    setting_names: Sequence[str]  # dotted keys of the serialised `RunContext` and `Plan`
    is_independent: bool  # whether its outputs depend on no other rule's settings
    output_patterns: Sequence[str]

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> RuleDependencies:
        return cls(
            content["name"], content["setting_names"], content["is_independent"], content["output_patterns"]
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "setting_names": self.setting_names,
            "is_independent": self.is_independent,
            "output_patterns": self.output_patterns,
        }


def select_settings(dotted_names: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values of `dotted_names`. A script receives only these, so it cannot depend on others."""
    return {name: reduce(getitem, name.split("."), settings) for name in dotted_names}


def remove_outdated_artifacts(
    rules: Sequence[RuleDependencies],
    settings: Mapping[str, Any],
    shards: Collection[str],
    missing_outputs: Collection[str],
) -> None:
    """Remove, from the working directory, the artifacts and logs of changed rules and of former shards.

    The first rule that writes one of `missing_outputs` counts as changed.
    """
    previous_hashes = load_optional_json(paths.STAGE_HASHES) or {}
    hashes, outdated_rules, cumulative_hash, follows_missing_output = {}, [], "", False
    for rule in rules:
        settings_hash = hash_json(select_settings(rule.setting_names, settings))
        cumulative_hash = hash_json([cumulative_hash, settings_hash])
        hashes[rule.name] = settings_hash if rule.is_independent else cumulative_hash
        follows_missing_output |= not set(rule.output_patterns).isdisjoint(missing_outputs)
        has_changed = hashes[rule.name] != previous_hashes.get(rule.name)
        if has_changed or (follows_missing_output and not rule.is_independent):
            outdated_rules.append(rule)
    # The logs of a rule that another version of coseg had would count among this run's costs.
    for name in previous_hashes.keys() - hashes.keys():
        for suffix in ("", ".json", ".log"):
            remove_path(Path(paths.LOGS, Path(name + suffix).name))
    # Clear their hashes first, so that a crash cannot leave a half-removed stage that counts as current.
    save_json(paths.STAGE_HASHES, hashes | dict.fromkeys(rule.name for rule in outdated_rules))
    for rule in reversed(outdated_rules):
        for pattern in (*rule.output_patterns, f"{paths.LOGS}/{rule.name}", f"{paths.LOGS}/{rule.name}.json"):
            remove_path(_strip_wildcards(pattern))
    save_json(paths.STAGE_HASHES, hashes)

    for path in paths.OBSOLETE_ARTIFACTS:
        remove_path(Path(path))
    _remove_former_shards([rule for rule in rules if rule.is_independent], shards)


def _remove_former_shards(rules: Sequence[RuleDependencies], shards: Collection[str]) -> None:
    patterns = [
        pattern for rule in rules for pattern in (*rule.output_patterns, f"{paths.LOGS}/{rule.name}/")
    ]
    for pattern in (paths.SHARD, *patterns):
        for file in _strip_wildcards(pattern).glob("*"):
            if (match := SHARD_FILE_NAME.fullmatch(file.name)) and match[1] not in shards:
                remove_path(file)


def _strip_wildcards(pattern: str) -> Path:
    """Return the file or directory that contains every match of `pattern`."""
    return Path(pattern.partition("{")[0])


def find_damaged_artifacts(output_directory: Path, *, verify_checksums: bool) -> Iterator[Path]:
    """Yield the truncated files in `work/` and, with `verify_checksums`, archives with a wrong CRC."""
    for file in (output_directory / paths.WORK).rglob("[!.]*"):
        if file.is_file() and not _is_intact(file, verify_checksums):
            yield file


def _is_intact(file: Path, verify_checksums: bool) -> bool:
    if file.suffix in FILE_TRAILERS:
        with file.open("rb") as stream:
            stream.seek(max(0, file.stat().st_size - 8))
            return stream.read().endswith(FILE_TRAILERS[file.suffix])
    if file.suffix != ".npz":
        return True
    if not verify_checksums:
        return zipfile.is_zipfile(file)
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except zipfile.BadZipFile, EOFError, ValueError, OSError:
        return False
