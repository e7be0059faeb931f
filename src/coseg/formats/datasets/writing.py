"""What the writers of all formats share: portable image names and encodings, and the export context."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import track

from coseg.core.parallel import parallel_map
from coseg.errors import CosegError
from coseg.formats.datasets.annotation_files import AnnotationEdits
from coseg.formats.datasets.catalog import DatasetImage
from coseg.formats.datasets.directory import IMAGE_ROLE, DatasetDirectory
from coseg.formats.datasets.geotags import remove_geotags
from coseg.formats.discovery import fold_name
from coseg.formats.images import ImageDecodeError, decode_upright_rgb, is_canonical_image, open_image
from coseg.formats.results.filenames import append_suffix, hash_stem

_LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
_MAX_JPEG_SIDE = 65500
_LONGEST_SUFFIX = "-0000000.png"  # of a cutout; an image's name and its label's must be truncated alike
# Characters that XML, UTF-8 or Windows cannot represent.
_UNSAFE_CHARACTERS = re.compile('[\x00-\x1f\ud800-\udfff\ufffe\uffff\\\\:*?"<>|]')


def sanitise_stem(stem: str, flat: bool) -> str:
    """Replace unsafe characters in `stem`. With `flat`, its directories become part of the name."""
    return _UNSAFE_CHARACTERS.sub("_", stem.replace("/", "__") if flat else stem)


def build_file_stems(images: Iterable[DatasetImage], flat: bool) -> dict[str, str]:
    """Return a distinct, portable file name without a suffix for each image key."""
    stems = {image: sanitise_stem(image.name, flat) for image in images}
    use_counts = Counter(map(fold_name, stems.values()))
    for image, stem in stems.items():
        if use_counts[fold_name(stem)] > 1 and stem != image.name:
            stem += "~" + hash_stem(image.record.path).replace("/", "")[:8]
        stems[image] = append_suffix(stem, _LONGEST_SUFFIX).removesuffix(_LONGEST_SUFFIX)
    return {image.key: stem for image, stem in stems.items()}


def encode_upright_copy(path: Path) -> tuple[str, bytes]:
    """Return the suffix and content of an upright JPEG or PNG without geotags, lossless where possible."""
    with open_image(path) as image:
        is_lossy = image.format in _LOSSY_FORMATS and max(image.size) <= _MAX_JPEG_SIDE
        suffix = ".jpg" if is_lossy else ".png"
        is_portable = image.format in ("JPEG", "MPO", "PNG") and is_canonical_image(image)
        if is_portable and (content := remove_geotags(path.read_bytes())):
            return suffix, content
        return suffix, encode_pixels(decode_upright_rgb(image), "JPEG" if is_lossy else "PNG", image)


def encode_pixels(pixels: np.ndarray, image_format: str, original: Image.Image) -> bytes:
    """Encode `pixels` with the colour profile of `original`, and no other metadata."""
    profile = original.info.get("icc_profile") if original.mode in ("RGB", "RGBA") else None
    options = {"quality": 95, "subsampling": 0} if image_format == "JPEG" else {"compress_level": 1}
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, icc_profile=profile, **options)
    return file.getvalue()


@dataclass(frozen=True)
class WorkerPool:
    """A parallel map over threads, with an optional progress bar."""

    thread_count: int
    show_progress: bool

    def map_items[Item, Result](
        self, phase: str, action: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each of `items` with the result of `action`, in order."""
        indexed = {str(index): item for index, item in enumerate(items)}
        results = parallel_map(lambda key: action(indexed[key]), indexed, self.thread_count)
        console = Console(stderr=True)
        if self.show_progress and console.is_terminal:
            results = iter(track(results, f"{phase:<20}", len(indexed), console=console))
        return ((indexed[key], result) for key, result in results)


@dataclass(frozen=True)
class ExportContext:
    """The state of one export, which each format's writer receives."""

    directory: DatasetDirectory
    workers: WorkerPool
    edits: AnnotationEdits
    previous_class_names: Mapping[int, str]
    splits: dict[str, str]  # by image key; empty in formats without a split

    @property
    def images(self) -> list[DatasetImage]:
        return self.directory.catalog.images

    @property
    def class_names(self) -> dict[int, str]:
        return self.directory.catalog.get_declared_class_names()

    def map_images[Result](
        self, phase: str, action: Callable[[DatasetImage], Result], images: Iterable[DatasetImage]
    ) -> Iterator[tuple[DatasetImage, Result]]:
        def run_action(image: DatasetImage) -> Result:
            try:
                return action(image)
            except ImageDecodeError as error:
                raise CosegError(f"{self.get_image_path(image)}: {error}") from None

        return self.workers.map_items(phase, run_action, images)

    def get_image_path(self, image: DatasetImage) -> Path:
        """Return the original if its run is being exported, else the data set's copy."""
        copy = self.directory.find_file(image.key, IMAGE_ROLE)
        return image.record.original or self.directory.path / (copy or image.record.path)

    def write_image(self, image: DatasetImage, parent: str, stem: str) -> str:
        """Publish `image` in the directory `parent`, and return its file name there."""
        path = self.get_image_path(image)
        if image.record.original:
            suffix, content = encode_upright_copy(path)
        else:  # a legacy copy still has its geotags
            content = path.read_bytes()
            suffix, content = path.suffix, remove_geotags(content) or content
        copy = self.directory.find_file(image.key, IMAGE_ROLE)
        if copy and PurePosixPath(copy).suffix != suffix and self.directory.is_edited(copy):
            suffix = PurePosixPath(copy).suffix
        self.directory.write_image_file(f"{parent}/{stem}{suffix}", content, image.key, IMAGE_ROLE)
        return stem + suffix


def encode_json_list(items: Iterable[str]) -> Iterator[str]:
    """Yield the chunks of a JSON list whose `items` are already encoded."""
    yield "["
    yield from (("," if index else "") + "\n" + item for index, item in enumerate(items))
    yield "\n]"
