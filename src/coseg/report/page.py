"""Render `report.html`, a single page that opens from disk, and insert evaluation scores into it."""

import base64
import heapq
import io
import json
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import cv2
import jinja2
import numpy as np
from PIL import Image

from coseg.core.structures import ClassNames, ImageRecord
from coseg.formats.results.aggregation import ImageRow, make_result_row, make_skipped_row
from coseg.formats.results.encoding import decode_contours, format_css_colour
from coseg.formats.results.export import EncodedInstance, ImageResult, read_results
from coseg.formats.results.filenames import escape_name, get_mask_path, get_preview_paths, hash_stem
from coseg.io.files import write_bytes
from coseg.io.paths import REPORT, SCORES

ASSET_DIRECTORY = Path(__file__).with_name("assets")
MAX_EXAMPLES_PER_CLASS = 4
MAX_LISTED_NEIGHBOURS = 8
MAX_THUMBNAIL_SIDE = 280  # pixels
FULL_SCORE_AREA_FRACTION = 0.02  # of the image; a smaller instance ranks lower as an example
TRUNCATION_PENALTY = 0.85  # factor on an example's score for each image border that it touches


class _ClassExample(NamedTuple):
    """An instance that can illustrate its class. Examples are ordered by `score`."""

    score: float
    image_index: int
    instance_index: int  # among the instances of that image


@dataclass
class _ClassSummary:
    """The counts and the best examples of one class, accumulated over the images."""

    class_id: int
    name: str
    image_count: int = 0
    instance_count: int = 0
    examples: list[_ClassExample] = field(default_factory=list)  # by descending score

    def add_image(self, image_index: int, image: ImageRecord, result: ImageResult) -> int:
        """Accumulate the instances of this class in `result`, which must have one, and return their count."""
        candidates = [
            _ClassExample(_score_example(instance, image), image_index, instance_index)
            for instance_index, instance in enumerate(result.instances)
            if instance.class_id == self.class_id
        ]
        self.image_count += 1
        self.instance_count += len(candidates)
        self.examples = heapq.nlargest(MAX_EXAMPLES_PER_CLASS, [*self.examples, max(candidates)])
        return len(candidates)


def write_report(
    output_directory: Path,
    image_directory: Path,
    class_names: ClassNames,
    images: Sequence[ImageRecord],
    record_paths: Sequence[Path],
    provenance: dict[str, Any],
) -> None:
    """Write `report.html` in `output_directory` from the shards' export records at `record_paths`.

    Any `scores.json` is deleted, because it describes the previous masks.
    """
    (output_directory / SCORES).unlink(missing_ok=True)
    image_entries, class_summaries = _summarise_results(class_names, images, record_paths)
    html = _load_template().render(
        title=format_title(image_directory),
        output_name=output_directory.resolve().name,
        images=image_entries,
        status_counts=Counter(entry["status"] for entry in image_entries),
        classes=[_make_class_entry(summary, output_directory, images) for summary in class_summaries],
        provenance=provenance,
    )
    write_bytes(output_directory / REPORT, escape_name(html).encode())


def format_title(image_directory: Path) -> str:
    """Return the last two components of `image_directory`, since the last is often just `photos`."""
    return escape_name(" / ".join(image_directory.resolve().parts[1:][-2:]))


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(ASSET_DIRECTORY),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["format_duration"] = _format_duration
    return environment.get_template("page.html")


def _format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, remainder = divmod(round(seconds), 60)
    return f"{minutes} min {remainder} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _summarise_results(
    class_names: ClassNames, images: Sequence[ImageRecord], record_paths: Sequence[Path]
) -> tuple[list[dict[str, Any]], list[_ClassSummary]]:
    """Return the JSON entry that `assets/data.js` reads for each of `images`, and a summary of each class."""
    summaries = {
        class_id: _ClassSummary(class_id, escape_name(name)) for class_id, name in class_names.items()
    }
    index_by_path = {image.path: index for index, image in enumerate(images) if not image.problem}
    entries = {
        index: _make_image_entry(make_skipped_row(image))
        for index, image in enumerate(images)
        if image.problem
    }
    for index, result in read_results(images, record_paths):
        image = images[index]
        instance_counts = [
            [class_id, summaries[class_id].add_image(index, image, result)] for class_id in result.class_ids
        ]
        neighbour_indices = [index_by_path[path] for path in result.neighbours if path in index_by_path]
        entries[index] = _make_image_entry(make_result_row(image, result)) | {
            "key": hash_stem(image.stem),
            "mask": quote(os.fsencode(get_mask_path(image.stem))),
            "size": [image.width, image.height],
            "confidence": result.confidence,
            "labelled": result.is_annotated,
            "counts": instance_counts,
            "neighbours": neighbour_indices[:MAX_LISTED_NEIGHBOURS],
        }
    return [entries[index] for index in range(len(images))], list(summaries.values())


def _make_image_entry(row: ImageRow) -> dict[str, Any]:
    """Return the keys that every image has, including a skipped one."""
    texts = {"path": row.image_path, "group": row.group, "status": row.status, "reason": row.reason}
    return {key: escape_name(text) for key, text in texts.items()}


def _make_class_entry(
    summary: _ClassSummary, output_directory: Path, images: Sequence[ImageRecord]
) -> dict[str, Any]:
    """Convert `summary` to the plain values that the template reads."""
    return {
        "id": summary.class_id,
        "name": summary.name,
        "colour": format_css_colour(summary.class_id),
        "image_count": summary.image_count,
        "instance_count": summary.instance_count,
        "thumbnail_uris": [
            _encode_thumbnail(output_directory, images[example.image_index], example.instance_index)
            for example in summary.examples
        ],
    }


def _score_example(instance: EncodedInstance, image: ImageRecord) -> float:
    """Score `instance` as an example of its class, in [0, 1].

    The score rises with confidence, area and the filled fraction of the box, and falls with truncation.
    """
    left, top, width, height = instance.box_xywh
    border_count = (left == 0) + (top == 0) + (left + width == image.width) + (top + height == image.height)
    size_factor = min(instance.area / (image.width * image.height) / FULL_SCORE_AREA_FRACTION, 1)
    shape_factor = (size_factor * instance.area / (width * height)) ** 0.5
    return instance.confidence * shape_factor * TRUNCATION_PENALTY**border_count


def _encode_thumbnail(output_directory: Path, image: ImageRecord, instance_index: int) -> str | None:
    """Return a WebP data URI of one instance of `image`, or None if the preview files are missing.

    The instance is cropped from the preview, because the full-size image may be very large.
    """
    _, preview_path, contours_path = get_preview_paths(image.stem)
    try:
        rings = decode_contours((output_directory / contours_path).read_bytes())[instance_index]["rings"]
        with Image.open(output_directory / preview_path) as preview:
            thumbnail = preview.convert("RGBA")
    except FileNotFoundError:
        return None
    scale_xy = thumbnail.width / image.width, thumbnail.height / image.height
    polygons = [(np.reshape(ring, (-1, 2)) * scale_xy).astype(np.int32) for ring in rings]
    alpha = np.zeros(thumbnail.size[::-1], np.uint8)
    cv2.fillPoly(alpha, polygons, (255,), cv2.LINE_AA)
    thumbnail.putalpha(Image.fromarray(alpha))
    thumbnail = thumbnail.crop(thumbnail.getbbox())
    thumbnail.thumbnail((MAX_THUMBNAIL_SIDE, MAX_THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "WEBP", quality=80, method=0)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


# A file or class name cannot match this, because the page escapes every "<" in its text and data.
# Reports from earlier versions have the same element, so its id must not change.
_SCORES_ELEMENT_PATTERN = re.compile(rb'(<script id="scores-data" type="application/json">)[^<]*')


def publish_scores(output_directory: Path, scores: dict[str, Any]) -> None:
    """Write `scores` to `scores.json`, and insert them into `report.html` without rendering it again."""
    write_bytes(output_directory / SCORES, json.dumps(scores, indent=2, allow_nan=False).encode() + b"\n")
    report_path = output_directory / REPORT
    if not report_path.exists():
        return
    # Mappings become lists of pairs, because JavaScript objects reorder integer-like keys.
    ordered_mappings = {
        key: [(escape_name(name), value) for name, value in scores[key].items()]
        for key in ("classes", "class_ap50", "class_mask_ap", "per_photo", "matched")
        if key in scores
    }
    payload = json.dumps(scores | ordered_mappings).replace("<", "\\u003c").encode()
    html = _SCORES_ELEMENT_PATTERN.sub(lambda match: match[1] + payload, report_path.read_bytes(), count=1)
    write_bytes(report_path, html)
