"""Add runs to a catalog: which recorded run each one continues, and which images are then published."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path, PurePosixPath

from coseg.formats.datasets.catalog import LEGACY_RUN_ID, SPLITS, Catalog, DatasetImage, Run, RunImage
from coseg.formats.datasets.directory import IMAGE_ROLE, IMAGES, DatasetDirectory
from coseg.formats.datasets.near_duplicates import compute_difference, compute_thumbnail
from coseg.formats.datasets.source import Source, ensure_identity, read_identity
from coseg.formats.datasets.writing import sanitise_stem
from coseg.formats.discovery import drop_suffix, fold_name
from coseg.formats.images import ImageDecodeError


def register_run(catalog: Catalog, source: Source, root: Path, excluded: Collection[Run]) -> Run:
    """Make `source` the newest run of the data set in `root`. It does not continue any of `excluded`.

    In doubt it becomes a new run, since continuing the wrong one would remove that run's images.
    """
    identity = ensure_identity(source.output_directory)
    location = os.path.relpath(source.output_directory.resolve(), root)
    image_location = os.path.relpath(source.image_directory.resolve(), root)
    digests, paths = {image.digest for image in source.images}, {image.path for image in source.images}

    def is_predecessor(run: Run) -> bool:
        """Return whether `source` supersedes `run`. A copy whose original still exists does not."""
        if run.location == location:
            return True
        return bool(identity) and run.identity == identity != read_identity(root / run.location)

    def is_continued(run: Run) -> bool:
        shared_count = sum(image.digest in digests for image in run.images)
        if identity and (run.identity, run.location) == (identity, location):
            has_same_files = any(image.path in paths for image in run.images)
            return shared_count > 0 or (run.image_location == image_location and has_same_files)
        is_other_directory = identity and run.identity and identity != run.identity
        return not is_other_directory and 2 * shared_count > len(run.images)

    predecessors = [run for run in reversed(catalog.runs) if run not in excluded and is_predecessor(run)]
    predecessors.sort(key=lambda run: run.location != location)
    run = next(filter(is_continued, predecessors), None)
    if run is None:
        run = Run(max((other.id for other in catalog.runs), default=LEGACY_RUN_ID) + 1, "", "", "")
    for predecessor in predecessors:
        predecessor.images = [image for image in predecessor.images if image.digest not in digests]
    run.identity, run.location, run.image_location = identity or run.identity, location, image_location
    run.images = source.selected_images
    catalog.runs = [*(other for other in catalog.runs if other is not run), run]
    return run


def publish_images(directory: DatasetDirectory) -> list[DatasetImage]:
    """Return one image for each file of the runs. Of runs with the same content, the newest wins."""
    catalog = directory.catalog
    owners = {record.digest: run for run in catalog.runs for record in run.images}
    images = [
        DatasetImage("", "", run, record)
        for run in sorted(catalog.runs, key=lambda run: run.id)
        for record in run.images
        if owners[record.digest] is run
    ]
    predecessors = _match_images(directory, images)
    used_keys = {image.key for image in catalog.images}
    for image in images:
        if previous := predecessors.get(image):
            image.key, image.annotations_digest = previous.key, previous.annotations_digest
            if previous.record.stem == image.record.stem or previous.run is not image.run:
                image.name = previous.name
        else:
            image.key = _find_unused_name(image.record.digest, used_keys.__contains__)
            used_keys.add(image.key)
    _assign_names(images, _find_user_images(directory))
    return images


def _match_images(
    directory: DatasetDirectory, images: Sequence[DatasetImage]
) -> dict[DatasetImage, DatasetImage]:
    """Return the previously published image that each of `images` continues."""
    criteria: tuple[Callable[[DatasetImage], object], ...] = (
        lambda image: (image.record.digest, image.record.path),
        lambda image: image.record.digest,
        lambda image: (image.run, image.record.path),
    )
    matches: dict[DatasetImage, DatasetImage] = {}
    for get_criterion in criteria:
        matched, candidates = set(matches.values()), defaultdict(list)
        for previous in directory.catalog.images:
            if previous not in matched:
                candidates[get_criterion(previous)].append(previous)
        for image in images:
            unmatched = candidates[get_criterion(image)]
            if image not in matches and unmatched and _is_same_scene(directory, unmatched[0], image.record):
                matches[image] = unmatched.pop(0)
    return matches


def _is_same_scene(directory: DatasetDirectory, previous: DatasetImage, record: RunImage) -> bool:
    """Distinguish a retouched image from a new one with its name, which must not inherit its edits."""
    copy = directory.find_file(previous.key, IMAGE_ROLE)
    if previous.record.digest == record.digest:
        return True
    has_same_size = (previous.record.width, previous.record.height) == (record.width, record.height)
    if record.original is None or not has_same_size:
        return False
    try:
        return (
            not copy
            or compute_difference(*map(compute_thumbnail, (directory.path / copy, record.original))) < 1
        )
    except ImageDecodeError:
        return False


def _find_user_images(directory: DatasetDirectory) -> list[str]:
    """Return the stems of the images that the user added to the data set."""
    stems = []
    for path in (directory.path / IMAGES).rglob("*"):
        name = PurePosixPath(path.relative_to(directory.path))
        if path.is_file() and str(name) not in directory.files:
            is_in_split = len(name.parts) == 3 and name.parts[1] in SPLITS
            stems.append(drop_suffix(name.name if is_in_split else str(name.relative_to(IMAGES))))
    return stems


def _assign_names(images: Sequence[DatasetImage], reserved_stems: Sequence[str]) -> None:
    """Name the unnamed `images`. One whose stem is in use outside its own run gets a hash appended."""

    def normalise_stem(stem: str) -> str:
        return fold_name(sanitise_stem(stem, flat=True))

    owners: dict[str, Run | None] = dict.fromkeys(map(normalise_stem, reserved_stems))
    owners |= {normalise_stem(image.name): image.run for image in images if image.name}
    used_names = {fold_name(image.name) for image in images}
    for image in images:
        if image.name:
            continue
        image.name = image.record.stem
        # Within a run, `build_file_stems` separates names that collide only once they are sanitised.
        if (
            owners.get(normalise_stem(image.name), image.run) is not image.run
            or fold_name(image.name) in used_names
        ):
            tagged = f"{image.name}~{image.record.digest[:8]}"
            image.name = _find_unused_name(tagged, lambda name: normalise_stem(name) in owners)
        owners[normalise_stem(image.name)] = image.run
        used_names.add(fold_name(image.name))


def _find_unused_name(name: str, is_used: Callable[[str], bool]) -> str:
    candidates = itertools.chain([name], (f"{name}~{index}" for index in itertools.count(2)))
    return next(itertools.filterfalse(is_used, candidates))
