"""One class list for all runs of a data set. An id, once assigned, keeps its meaning."""

import itertools
from collections.abc import Mapping

from scipy.cluster.hierarchy import DisjointSet

from coseg.core.classes import is_automatic_name
from coseg.core.structures import MAX_CLASSES
from coseg.core.text import format_truncated_list
from coseg.errors import CosegError
from coseg.formats.datasets.catalog import LEGACY_RUN_ID, Catalog, DatasetClass, Run, SourceClass
from coseg.formats.datasets.source import Source, read_identity

_LOCAL_PREFIX = "local:"
_RENAME_COMMAND = "`coseg classes OUT --rename`"


def get_fingerprint(run: Run, source: Source, class_id: int) -> str:
    """Return the class's fingerprint. A run without one gets a substitute that holds for its own ids."""
    return source.class_fingerprints.get(class_id) or f"{_LOCAL_PREFIX}{run.identity or run.id}:{class_id}"


def build_source_class(run: Run, source: Source, class_id: int, name: str, dataset_id: int) -> SourceClass:
    aliases = {source.class_aliases[class_id]} if class_id in source.class_aliases else set()
    return SourceClass(name, get_fingerprint(run, source, class_id), dataset_id, aliases)


def link_class(catalog: Catalog, row: SourceClass, source: Source, class_id: int) -> None:
    """Record that `row` is the class `class_id` of `source`, so that runs with its model match it."""
    identifiers = source.class_fingerprints.get(class_id), source.class_aliases.get(class_id)
    row.aliases.update(filter(None, identifiers))
    catalog.classes[row.dataset_id].fingerprints |= row.aliases


def merge_classes(catalog: Catalog, sources: Mapping[Run, Source], reuse_retired_ids: bool) -> list[str]:
    """Map the classes of `sources` to those of `catalog`, and return warnings. Conflicts raise CosegError.

    With `reuse_retired_ids`, a class takes the id of an unused one with the same automatic name.
    """
    previous_classes = {run: run.classes for run in sources}
    for origin in filter(None, (source.origin for source in sources.values())):
        _link_recorded_origin(catalog, origin)
    # Renames come first, so that a new run can match by a name that another got in the same command.
    for run, source in sources.items():
        _update_known_classes(catalog, run, source)
    for run, source in sources.items():
        _add_new_classes(catalog, run, source, reuse_retired_ids)
    _check_distinct_names(catalog)
    _check_shared_classes(catalog)
    for run, source in sources.items():
        _record_merges(catalog, run, source, previous_classes[run])
    names = catalog.get_class_names()
    return _build_merge_warnings(catalog) + [
        f"The class '{row.name}' of {run.name} is called '{names[row.dataset_id]}' in the data set."
        for run in sources
        for row in run.classes.values()
        if row.name != names[row.dataset_id]
    ]


def _link_recorded_origin(catalog: Catalog, origin: Source) -> None:
    """Update the identifiers of a run that was exported without fingerprints, and may have been rerun."""
    identity = read_identity(origin.output_directory)
    for run in catalog.runs:
        if identity and run.identity == identity and not origin.is_applied:
            for class_id, row in run.classes.items():
                if row.fingerprint.startswith(_LOCAL_PREFIX):
                    link_class(catalog, row, origin, class_id)


def _record_merges(catalog: Catalog, run: Run, source: Source, previous: Mapping[int, SourceClass]) -> None:
    """Record which of the `previous` classes of `run` have been merged into others."""
    for class_id, row in previous.items():
        target = run.classes.get(source.class_edits.resolve_id(class_id))
        if class_id not in run.classes and target and target.dataset_id != row.dataset_id:
            run.new_merges[row.dataset_id] = target.dataset_id
            catalog.classes[row.dataset_id].merged_into = target.dataset_id


def _build_merge_warnings(catalog: Catalog) -> list[str]:
    """Name the runs that keep a class which another run has just merged."""
    names, warnings = catalog.get_class_names(), []
    for run in catalog.runs:
        for source_id, target_id in run.new_merges.items():
            if members := _find_members(catalog, source_id):
                run_names = format_truncated_list(list(dict.fromkeys(other.name for other, _ in members)))
                warnings.append(
                    f"{run.name} merged '{names[source_id]}' into '{names[target_id]}', but it stays a class "
                    f"of {run_names}. To merge it there, use `coseg classes OUT --merge` and export again."
                )
    return warnings


def _update_known_classes(catalog: Catalog, run: Run, source: Source) -> None:
    previous, run.classes = run.classes, {}
    for class_id, name in source.class_names.items():
        if (row := previous.get(class_id)) is None:
            continue
        fingerprint = get_fingerprint(run, source, class_id)
        if row.fingerprint.startswith(_LOCAL_PREFIX):
            for other in (other for other_run in catalog.runs for other in other_run.classes.values()):
                if other.fingerprint == row.fingerprint:
                    other.fingerprint = fingerprint
        elif row.fingerprint != fingerprint and row.name != name:
            continue  # another model was applied, whose ids mean other classes
        if row.name != name:
            catalog.classes[row.dataset_id].name = name
        run.classes[class_id] = updated = build_source_class(run, source, class_id, name, row.dataset_id)
        # A rerun changes the arrays and keeps the ids, whereas another applied model may change both.
        is_local = row.fingerprint.startswith(_LOCAL_PREFIX)
        if (not source.is_applied) if is_local else row.fingerprint == fingerprint:
            updated.aliases |= row.aliases
        catalog.classes[row.dataset_id].fingerprints |= updated.identifiers


def _add_new_classes(catalog: Catalog, run: Run, source: Source, reuse_retired_ids: bool) -> None:
    active_ids = catalog.get_class_names().keys()

    def match_fingerprint(class_id: int) -> list[int]:
        identifiers = {get_fingerprint(run, source, class_id), source.class_aliases.get(class_id)}
        return [dataset_id for dataset_id, row in catalog.classes.items() if identifiers & row.fingerprints]

    def match_name(class_id: int) -> list[int]:
        name = source.class_names[class_id]
        matches = [dataset_id for dataset_id, row in catalog.classes.items() if row.name == name]
        if is_automatic_name(name):
            return [
                dataset_id for dataset_id in matches if reuse_retired_ids and dataset_id not in active_ids
            ]
        return matches

    def keep_id(class_id: int) -> list[int]:
        return [] if class_id in catalog.classes else [class_id]

    def allocate_id(class_id: int) -> list[int]:
        # Above all others, since a gap is an id that a run has used and may use again.
        if (dataset_id := max(catalog.classes, default=0) + 1) > MAX_CLASSES:
            raise CosegError(
                f"the class '{source.class_names[class_id]}' of {run.name} exceeds the limit of "
                f"{MAX_CLASSES} class ids in a data set; export to a new directory"
            )
        return [dataset_id]

    for find_ids in (match_fingerprint, match_name, keep_id, allocate_id):
        for class_id in sorted(source.class_names.keys() - run.classes.keys()):
            free_ids = set(find_ids(class_id)) - {row.dataset_id for row in run.classes.values()}
            if not free_ids:
                continue
            dataset_id = min(free_ids & active_ids or free_ids)
            name = source.class_names[class_id]
            if dataset_id not in active_ids and find_ids is not match_fingerprint:
                catalog.classes[dataset_id] = DatasetClass(name)
            target = catalog.classes[dataset_id]
            if dataset_id not in active_ids or (
                is_automatic_name(target.name) and not is_automatic_name(name)
            ):
                target.name = name
            run.classes[class_id] = build_source_class(run, source, class_id, name, dataset_id)
            target.fingerprints |= run.classes[class_id].identifiers
            target.merged_into = None


def _find_members(catalog: Catalog, dataset_id: int) -> list[tuple[Run, SourceClass]]:
    return [
        (run, row) for run in catalog.runs for row in run.classes.values() if row.dataset_id == dataset_id
    ]


def _check_distinct_names(catalog: Catalog) -> None:
    ids_by_name: dict[str, int] = {}
    for dataset_id, name in catalog.get_class_names().items():
        if (other_id := ids_by_name.setdefault(name, dataset_id)) == dataset_id:
            continue
        first, second = (_find_members(catalog, class_id)[0][0] for class_id in (other_id, dataset_id))
        if not is_automatic_name(name):
            raise CosegError(
                f"the data set's classes {other_id} (from {first.name}) and {dataset_id} (from "
                f"{second.name}) would both be called '{name}'; rename one with {_RENAME_COMMAND}, or export "
                "all runs to a new directory to merge them"
            )
        if LEGACY_RUN_ID in (first.id, second.id):
            run_name = second.name if first.id == LEGACY_RUN_ID else first.name
            raise CosegError(
                f"the data set does not record whether its '{name}' is that of {run_name}; if so, pass the "
                "output directory that it was made from too, after giving the class one name in both with "
                f"{_RENAME_COMMAND}; to add it as a separate class, name it only in {run_name}"
            )
        if first.location == second.location:
            raise CosegError(
                f"the data set has photos of an earlier run in {second.name}, whose '{name}' is another "
                f"class; name the new class with {_RENAME_COMMAND}, or export to a new directory"
            )
        raise CosegError(
            f"'{name}' is not the same class in {first.name} and in {second.name}; name the classes with "
            f"{_RENAME_COMMAND}, using one name where they are the same, and export both together"
        )


def _check_shared_classes(catalog: Catalog) -> None:
    """Refuse a rename in one run that would relabel another's objects, which had only the name in common."""
    for dataset_id in catalog.get_class_names():
        members = _find_members(catalog, dataset_id)
        components = DisjointSet(range(len(members)))
        for (index, (_, row)), (other_index, (_, other)) in itertools.combinations(enumerate(members), 2):
            if row.identifiers & other.identifiers or (
                row.name == other.name and not is_automatic_name(row.name)
            ):
                components.merge(index, other_index)
        for index, (run, row) in enumerate(members):
            if not components.connected(0, index):
                first_run, first_row = members[0]
                raise CosegError(
                    f"the data set's class {dataset_id} is '{first_row.name}' in {first_run.name} but "
                    f"another class, '{row.name}', in {run.name}; give both one name with {_RENAME_COMMAND} "
                    "and export them together, or export to a new directory"
                )
