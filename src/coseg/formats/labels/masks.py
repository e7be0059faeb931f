"""Read mask images: for each input image a semantic mask, an instance mask, or one of each.

A semantic mask has one code per class, and an instance mask one per instance. See `mask_decoding` for codes.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from skimage.measure import label as label_components

from coseg.core.masks import (
    CroppedMask,
    crop_mask,
    find_class_components,
    find_components,
    split_instance_map,
)
from coseg.core.scene import make_mask_annotation
from coseg.core.structures import BACKGROUND, MAX_CLASSES, Annotation, ImageRecord, Instance
from coseg.errors import CosegError
from coseg.formats import limits
from coseg.formats.labels.class_names import (
    BACKGROUND_NAME,
    DEFAULT_CLASS_NAME,
    IGNORE_NAME,
    get_reserved_label,
    make_placeholder_name,
    read_declared_classes,
)
from coseg.formats.labels.filename_matching import FilenameMatcher
from coseg.formats.labels.label_maps import find_class_table
from coseg.formats.labels.label_set import LabelEntry, ParsedLabels
from coseg.formats.labels.mask_decoding import (
    RGB_FLAG,
    WHITE,
    MaskSummary,
    read_mask,
    snap_colour,
    summarise_mask,
)
from coseg.formats.labels.mask_discovery import get_mask_suffix, has_instance_mask_name, strip_mask_affix
from coseg.formats.labels.parsing import wrap_file_errors
from coseg.formats.labels.shapes import MaskShape

# Thresholds for telling instance masks from semantic masks.
_MIN_INSTANCE_CODES = 6  # in one mask; fewer are classes, unless the file names suggest instances
_MIN_HINTED_INSTANCE_CODES = 2
_MAX_UNSHARED_CLASSES = 16  # in all masks; more codes that rarely recur are instances
_MIN_DISTINCT_FRACTION = 0.75  # of the codes in all masks, if they rarely recur
_MIN_SEQUENCE_FILL_FRACTION = 0.75  # of the ids up to the largest, since some may have been deleted
_MIN_CONNECTED_FRACTION = 0.8  # of the codes; occlusion splits the other instances
_MAX_SAMPLED_MASKS = 20


@dataclass(frozen=True)
class _CodeMapping:
    """The meaning of the codes in a set of masks."""

    names_by_file: dict[Path, dict[int, str]]  # the class name of each code in each mask
    declared_classes: dict[int, str]
    codes_are_instances: bool = False


def read_masks(files: list[Path], matcher: FilenameMatcher, as_shapes: bool = False) -> ParsedLabels:
    """Read the mask `files`. With `as_shapes`, semantic masks get shapes too: their connected components."""
    images: dict[Path, ImageRecord] = {}
    summaries: dict[Path, MaskSummary] = {}
    for file in files:
        image_name = file.stem if matcher.find_candidates(file, file.stem) else strip_mask_affix(file.stem)
        image = matcher.find_image(file, image_name)
        if not image.problem:
            with wrap_file_errors(file):
                images[file], summaries[file] = image, summarise_mask(file)
            matcher.compute_scale(file, image, *summaries[file].size)  # only to validate the size
    if not images:
        return ParsedLabels([], {})

    instance_files = [
        file for file, image in images.items() if has_instance_mask_name(file, matcher.label_directory, image)
    ]
    semantic_images = {images[file] for file in images.keys() - instance_files}
    for file in instance_files:
        if semantic_images and images[file] not in semantic_images:
            raise CosegError(f"{file} is an instance mask, and unlike the others has no mask of classes.")
    paired_files = {images[file]: file for file in instance_files if images[file] in semantic_images}
    summaries = {
        file: summary for file, summary in summaries.items() if paired_files.get(images[file]) != file
    }
    mapping = _interpret_codes(summaries, images, matcher, has_only_instance_masks=not semantic_images)

    entries = []
    for file, names_by_code in mapping.names_by_file.items():
        image = images[file]
        instance_file = file if mapping.codes_are_instances else paired_files.get(image)
        if instance_file or as_shapes:
            shapes = _MaskPair(image, file, names_by_code, instance_file).make_shapes()
            entries.append(LabelEntry.from_shapes(file, image, shapes))
        else:
            class_names = {name for name in names_by_code.values() if get_reserved_label(name) != BACKGROUND}
            make_annotation = partial(_load_semantic_annotation, file, image, names_by_code)
            entries.append(LabelEntry(str(file), image, class_names, make_annotation))
    return ParsedLabels(entries, mapping.declared_classes)


def _interpret_codes(
    summaries: Mapping[Path, MaskSummary],
    images: Mapping[Path, ImageRecord],
    matcher: FilenameMatcher,
    has_only_instance_masks: bool,
) -> _CodeMapping:
    """Name the codes in `summaries`: by a class table, or else as instances, or else by a class list."""
    first_file, label_directory = next(iter(summaries)), matcher.label_directory
    if not has_only_instance_masks and (table := find_class_table(first_file, label_directory)):
        get_table = cache(lambda parent: find_class_table(parent / first_file.name, label_directory) or table)
        names_by_file = {
            file: get_table(file.parent).resolve_names(file, summary) for file, summary in summaries.items()
        }
        return _CodeMapping(names_by_file, table.classes)

    listed_classes = read_declared_classes(first_file, matcher, parent_levels=1)
    has_cellpose_names = all(get_mask_suffix(file, images[file]).endswith("masks") for file in summaries)
    if has_only_instance_masks or (
        len(listed_classes) <= 1 and _are_instance_masks(summaries, images, has_cellpose_names)
    ):
        classes = listed_classes if len(listed_classes) == 1 else {1: DEFAULT_CLASS_NAME}
        names_by_file = {file: _name_instances(summary, classes[1]) for file, summary in summaries.items()}
        return _CodeMapping(names_by_file, classes, codes_are_instances=True)
    return _interpret_semantic_codes(summaries, listed_classes)


def _interpret_semantic_codes(
    summaries: Mapping[Path, MaskSummary], listed_classes: dict[int, str]
) -> _CodeMapping:
    palette_indices = _merge_palettes(summaries.values())
    known_codes = _list_exact_codes(summaries.values())
    values_by_file = {
        file: _canonicalise_codes(summary, palette_indices, known_codes)
        for file, summary in summaries.items()
    }
    all_values = {value for values in values_by_file.values() for value in values.values()}
    names_by_value, classes = _name_values(all_values, listed_classes)
    names_by_file = {}
    for file, values in values_by_file.items():
        if unnamed_values := set(values.values()) - names_by_value.keys() - {BACKGROUND}:
            raise CosegError(
                f"{file}: the value {min(unnamed_values)} is not among the {len(listed_classes)} class names."
            )
        names_by_file[file] = {
            code: names_by_value[value] for code, value in values.items() if value != BACKGROUND
        }
    return _CodeMapping(names_by_file, classes)


def _list_exact_codes(summaries: Collection[MaskSummary]) -> list[int]:
    """List the grey levels and colours of those `summaries` that were not estimated by quantisation."""
    return sorted(
        {code for summary in summaries if summary.is_exact and not summary.palette for code in summary.codes}
    )


def _merge_palettes(summaries: Collection[MaskSummary]) -> dict[int, int] | None:
    """Return the index of each palette colour, or None if an editor or optimiser has reordered a palette."""
    palette_indices = {0: BACKGROUND}
    for summary in summaries:
        if len(set(summary.palette.values())) == len(summary.palette):  # duplicate colours identify no class
            for index, colour in summary.palette.items():
                if palette_indices.setdefault(colour, index) != index and index != WHITE:
                    return None
    return palette_indices


def _canonicalise_codes(
    summary: MaskSummary, palette_indices: dict[int, int] | None, known_codes: list[int]
) -> dict[int, int]:
    """Map the codes in `summary` to values that mean the same class in every mask.

    Estimated colours are snapped to `known_codes`, to which new ones are appended.
    """
    if palette_indices is None and summary.palette:
        return summary.palette
    values = {code: code if summary.is_exact else snap_colour(code, known_codes) for code in summary.codes}
    if not summary.is_exact:
        known_codes += sorted(set(values.values()).difference(known_codes))
    # A palette mask that was converted to RGB recovers its indices from the other masks' palettes.
    return {
        code: (palette_indices or {}).get(value, value) if value >= RGB_FLAG else value
        for code, value in values.items()
    }


def _name_values(values: set[int], listed_classes: dict[int, str]) -> tuple[dict[int, str], dict[int, str]]:
    """Return class names by canonical mask value, and by class id."""
    foreground_values = sorted(values - {BACKGROUND})
    if foreground_values == [WHITE]:  # binary masks
        classes = listed_classes or {1: DEFAULT_CLASS_NAME}
        return {WHITE: classes[1]}, classes
    if foreground_values and foreground_values[-1] >= RGB_FLAG:
        names = {
            value: f"colour_{value - RGB_FLAG if value >= RGB_FLAG else value * 0x010101:06x}"
            for value in foreground_values
        }
        if BACKGROUND not in values and WHITE in values:  # colours on a white background
            names[WHITE] = BACKGROUND_NAME
        return names, dict(
            enumerate(sorted(name for name in names.values() if get_reserved_label(name) is None), 1)
        )
    classes = listed_classes or {
        value: make_placeholder_name(value) for value in foreground_values if value != WHITE
    }
    return classes | {WHITE: IGNORE_NAME}, classes


def _load_semantic_annotation(
    file: Path, image: ImageRecord, names_by_code: dict[int, str], class_indices: dict[str, int]
) -> Annotation:
    """Convert the semantic mask `file` to a label map, whose connected components are the instances."""
    with wrap_file_errors(file):
        code_map = read_mask(file, image)
    label_map = np.full(code_map.shape, BACKGROUND, np.uint8)
    for code, name in names_by_code.items():
        reserved_label = get_reserved_label(name)
        class_index = class_indices[name] if reserved_label is None else reserved_label
        np.copyto(label_map, class_index, where=code_map == code)
    with wrap_file_errors(file):
        components = _enforce_instance_limits(find_class_components(label_map), limits.MASK_OBJECTS)
        instances = tuple(
            Instance(class_index, crop.box_xyxy, crop.pixels) for class_index, crop in components
        )
    return replace(make_mask_annotation(label_map), instances=instances)


def _are_instance_masks(
    summaries: Mapping[Path, MaskSummary], images: Mapping[Path, ImageRecord], has_name_hint: bool
) -> bool:
    """Infer whether the codes in `summaries` are instance ids. Raise CosegError if that is ambiguous.

    `has_name_hint` is true if the file names suggest instance masks.
    """
    codes_by_file = {file: set(summary.codes) - {BACKGROUND, WHITE} for file, summary in summaries.items()}
    files = sorted(filter(codes_by_file.get, codes_by_file), key=lambda file: -len(codes_by_file[file]))
    code_sets = [codes_by_file[file] for file in files]  # the largest first
    min_code_count = _MIN_HINTED_INSTANCE_CODES if has_name_hint else _MIN_INSTANCE_CODES
    if not code_sets or len(code_sets[0]) < min_code_count:
        return False
    component_counts = [_count_components(file, images[file]) for file in files[:_MAX_SAMPLED_MASKS]]
    if np.mean(np.concatenate(component_counts) == 1) < _MIN_CONNECTED_FRACTION:
        return False
    distinct_count, total_count = len(set().union(*code_sets)), sum(map(len, code_sets))
    are_nested = all(larger >= smaller for larger, smaller in pairwise(code_sets))
    are_sequential = all(len(codes) >= _MIN_SEQUENCE_FILL_FRACTION * max(codes) for codes in code_sets)
    are_rarely_shared = distinct_count > max(_MAX_UNSHARED_CLASSES, _MIN_DISTINCT_FRACTION * total_count)
    if (
        (are_nested and code_sets[0] != code_sets[-1])
        or (has_name_hint and (are_nested or are_sequential))
        or (are_rarely_shared and len(code_sets) > 1)
        or distinct_count > MAX_CLASSES
        or all(summary.is_high_bit_depth for summary in summaries.values())
    ):
        return True
    if are_nested or are_sequential:
        raise CosegError(
            f"{files[0]} has {len(code_sets[0])} values of one connected region each, which could be objects "
            "or classes; for objects, end the masks' names in _instances, and for classes, list them in "
            "classes.txt."
        )
    return False


def _count_components(file: Path, image: ImageRecord) -> np.ndarray:
    """Return the (n,) number of connected components of each non-zero code in the mask `file`."""
    with wrap_file_errors(file):
        code_map = read_mask(file, image)
    component_map = label_components(code_map)
    component_codes = np.zeros(component_map.max() + 1, code_map.dtype)
    component_codes[component_map] = code_map
    return np.unique(component_codes[1:], return_counts=True)[1]


def _name_instances(summary: MaskSummary, class_name: str) -> dict[int, str]:
    names = {code: class_name for code in summary.codes if code != BACKGROUND}
    # 255 marks ignored pixels only if the other codes are consecutive from 1 and do not reach it.
    if (
        WHITE in names
        and len(names) > 1
        and not summary.is_high_bit_depth
        and max(names.keys() - {WHITE}) < len(names) < WHITE
    ):
        names[WHITE] = IGNORE_NAME
    return names


@dataclass(frozen=True, eq=False)
class _MaskPair:
    """The class and instance masks of one image. They are decoded again on demand, to bound memory."""

    image: ImageRecord
    class_file: Path
    names_by_code: dict[int, str]  # for the codes in `class_file`
    instance_file: Path | None  # may be `class_file`. If None, the instances are connected components

    def make_shapes(self) -> list[MaskShape]:
        return [
            MaskShape(class_name, partial(self._load_instance_mask, index), bounds_xyxy=crop.box_xyxy)
            for index, (class_name, crop) in enumerate(_load_instances(self))
        ]

    def _load_instance_mask(self, index: int) -> CroppedMask:
        return _load_instances(self)[index][1]


@lru_cache(maxsize=1)  # the shapes of one image are rasterised consecutively
def _load_instances(pair: _MaskPair) -> list[tuple[str, CroppedMask]]:
    """Return the class name and cropped mask of each instance and ignored region in `pair`."""
    read_code_map: Callable[[Path], np.ndarray] = lru_cache(partial(read_mask, image=pair.image))
    with wrap_file_errors(pair.class_file):
        code_map = read_code_map(pair.class_file)
    with wrap_file_errors(pair.instance_file or pair.class_file):
        instance_map = read_code_map(pair.instance_file) if pair.instance_file else np.zeros_like(code_map)
        instances = _extract_instances(code_map, pair.names_by_code, instance_map)
        return list(_enforce_instance_limits(instances, limits.IMAGE_SHAPES))


def _extract_instances(
    code_map: np.ndarray, names_by_code: dict[int, str], instance_map: np.ndarray
) -> Iterator[tuple[str, CroppedMask]]:
    for class_name in dict.fromkeys(names_by_code.values()):
        class_mask = np.isin(code_map, [code for code, name in names_by_code.items() if name == class_name])
        if get_reserved_label(class_name) is None:
            yield from ((class_name, crop) for crop in _split_class_mask(class_mask, instance_map))
        elif get_reserved_label(class_name) != BACKGROUND and (ignored_region := crop_mask(0, 0, class_mask)):
            yield class_name, ignored_region


def _split_class_mask(class_mask: np.ndarray, instance_map: np.ndarray) -> Iterator[CroppedMask]:
    """Split the bool `class_mask` by the ids in `instance_map`, and where those are 0, by connectivity."""
    has_id = class_mask & (instance_map != BACKGROUND)
    consecutive_ids = np.zeros(instance_map.shape, np.int32)
    consecutive_ids[has_id] = np.unique(instance_map[has_id], return_inverse=True)[1] + 1
    yield from split_instance_map(consecutive_ids)
    yield from find_components(class_mask & ~has_id)


def _enforce_instance_limits[Label](
    instances: Iterable[tuple[Label, CroppedMask]], count_limit: limits.Limit
) -> Iterator[tuple[Label, CroppedMask]]:
    """Yield `instances`, and raise LimitError as soon as their count or total box area is over its limit."""
    total_box_area = 0
    for instance_count, (class_label, crop) in enumerate(instances, 1):
        total_box_area += crop.pixels.size
        count_limit.check_value(instance_count)
        limits.IMAGE_BOX_AREA.check_value(total_box_area)
        yield class_label, crop
