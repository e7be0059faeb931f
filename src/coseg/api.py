"""Run coseg from Python, and read a finished run."""

from __future__ import annotations  # or `inspect.signature` fails on the names imported for typing alone

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from coseg.config import Config, merge_settings
from coseg.core.classes import ClassEdits, parse_id_keys
from coseg.core.settings import Detail, MinScore
from coseg.core.structures import ImageRecord
from coseg.errors import CosegError
from coseg.evaluation.comparison import serialise_scores
from coseg.formats.results.filenames import escape_name, get_mask_path
from coseg.io import paths
from coseg.io.files import StrPath, hash_json, load_json, load_optional_json, save_json
from coseg.runner import run_context, updating
from coseg.runner.lock import lock_directory
from coseg.runner.rerun_config import configure_rerun, configure_run
from coseg.store.state import has_complete_results, locate_state_file, relocate_paths

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

    from coseg.evaluation.scoring import Scores
    from coseg.formats.datasets import Dataset
    from coseg.ingest.class_editing import ClassCommand
    from coseg.review.actions import Review


class Masks(Mapping[str, "np.ndarray"]):
    """(height, width) uint8 maps of class ids by each image's relative path, read on demand."""

    def __init__(self, output_directory: Path, images: Sequence[ImageRecord]) -> None:
        self._files = {
            image.path: output_directory / get_mask_path(image.stem) for image in images if not image.problem
        }
        # The tables escape paths that are not UTF-8, and those spellings are keys too.
        self._unescaped_paths = {escape_name(path): path for path in self._files if escape_name(path) != path}

    def __getitem__(self, image_path: str) -> np.ndarray:
        import numpy as np
        from PIL.PngImagePlugin import PngImageFile

        # Not through `Image.open`, whose pixel limit is below the size of the largest images.
        with PngImageFile(self._files[self._unescaped_paths.get(image_path, image_path)]) as mask:
            return np.array(mask)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


@dataclass(frozen=True)
class Result:
    """A finished run. Its members are read from the output directory `out` on first use.

    `image_directory`, `image_records` and `class_fingerprints` serve `coseg.dataset_export`, and may change.
    """

    out: Path

    def __post_init__(self) -> None:
        if not has_complete_results(self.out):
            raise CosegError(f"{self.out} does not hold a finished run")

    @cached_property
    def provenance(self) -> dict[str, Any]:
        """The content of provenance.json."""
        return load_json(self.out / paths.PROVENANCE)

    @property
    def classes(self) -> list[str]:
        """The names of ids 1, 2, ...; an id that is no longer in use is called `unused_<id>`."""
        return list(self.provenance["classes"])

    @property
    def names(self) -> dict[int, str]:
        """The class names by id."""
        return parse_id_keys(self.provenance.get("names", {})) or dict(enumerate(self.classes, 1))

    @cached_property
    def masks(self) -> Masks:
        return Masks(self.out, self.image_records)

    @cached_property
    def photos(self) -> pd.DataFrame:
        """A row for each input file, as in photos.csv, without the apostrophes meant for spreadsheets."""
        import pandas as pd

        text_columns = dict.fromkeys(("photo", "group", "reason", "mask"), str)
        frame = pd.read_csv(
            self.out / "photos.csv", dtype=text_columns, keep_default_na=False, na_values={"confidence": ""}
        )
        real_names = {escape_name(name) for image in self.image_records for name in (image.path, image.group)}
        for column in ("photo", "group"):
            frame[column] = [name if name in real_names else name.removeprefix("'") for name in frame[column]]
        return frame

    @cached_property
    def objects(self) -> pd.DataFrame:
        """A row for each instance, as in objects.parquet."""
        import pandas as pd

        return pd.read_parquet(self.out / "objects.parquet")

    def evaluate(self, truth: StrPath) -> Scores:
        """Score the masks against `truth`, in any label format, and add the scores to the report."""
        updating.try_update_results(self.out, None, False)
        return _evaluate_result(Result(self.out), Path(truth).absolute())

    def review(self, *, cores: int | None = None) -> Review:
        """Open a review of the images, as `coseg review` does. Use it in a `with` block."""
        from coseg.review.actions import Review

        return Review(self.out, cores=cores)

    def dataset(
        self,
        folder: StrPath,
        format: str,
        *,
        val: float | None = None,
        only_accepted: bool = False,
        min_score: MinScore | None = None,
        min_area: int | None = None,
        cores: int | None = None,
        progress: bool = False,
    ) -> Dataset:
        """Write a self-contained data set to `folder`, or update it, as `coseg dataset` does."""
        options: dict[str, Any] = {
            "val": val,
            "only_accepted": only_accepted,
            "cores": cores,
            "progress": progress,
        }
        options |= {"min_score": min_score, "min_area": min_area}
        return update_dataset([self.out], Path(folder).absolute(), format, **options)

    def edit_classes(
        self,
        rename: Mapping[int | str, str] | None = None,
        merge: Sequence[Sequence[int | str]] = (),
        drop: Sequence[int | str] = (),
        *,
        cores: int | None = None,
        progress: bool = False,
    ) -> Result:
        """Rename, merge or drop classes, given by id or by name. Return the updated result."""
        from coseg.ingest.class_editing import ClassCommand

        command = ClassCommand(list((rename or {}).items()), list(map(list, merge)), list(drop))
        store_class_command(self.out, command, cores, progress)
        return _run_config(configure_rerun(self.out), cores, progress)

    @cached_property
    def image_directory(self) -> Path:
        """Where the run's images are now, even if the project was moved or copied."""
        image_checksums = self.provenance.get("inputs", {})
        return Path(relocate_paths(self.provenance["config"], self.out, image_checksums)["photos"])

    @cached_property
    def image_records(self) -> list[ImageRecord]:
        from coseg.store.manifest import load_manifest

        return load_manifest(locate_state_file(self.out, paths.PUBLISHED_MANIFEST))

    @property
    def class_fingerprints(self) -> dict[int, str]:
        """A hash by class id that survives renaming, and that models carry. Empty before version 0.3."""
        return parse_id_keys(self.provenance.get("fingerprints", {}))


def load(out: StrPath) -> Result:
    """Open the run in the output directory `out`, after completing it if it was interrupted."""
    output_directory = Path(out).absolute()
    updating.complete_update(output_directory, None, False)
    return Result(output_directory)


def run(
    photos: StrPath,
    out: StrPath,
    *,
    k: int | Literal["auto"] | None = None,
    labels: StrPath | Sequence[StrPath] | None = None,
    examples: StrPath | Sequence[StrPath] | None = None,
    preset: str | None = None,
    detail: Detail | None = None,
    min_score: MinScore | None = None,
    min_area: int | None = None,
    seed: int | None = None,
    cores: int | None = None,
    settings: Mapping[str, Any] | None = None,
    reset: bool = False,
    progress: bool = False,
) -> Result:
    """Cosegment the images in `photos` into `out`, as `coseg run` does.

    `settings` is nested like config.yaml. Those not given stay as in the last run in `out`, unless `reset`
    is set. Raises CosegError for anything that the command would report.
    """
    arguments: dict[str, Any] = {"photos": photos, "out": out, "k": k, "labels": labels, "examples": examples}
    arguments |= {"preset": preset, "seed": seed, "detail": detail, "reset": reset or None}
    arguments |= {"min_score": min_score, "min_area": min_area}
    overrides = merge_settings(
        settings or {}, {key: value for key, value in arguments.items() if value is not None}
    )
    return _run_config(configure_run(overrides), cores, progress)


def apply(
    model: StrPath,
    photos: StrPath,
    out: StrPath,
    *,
    min_score: MinScore | None = None,
    min_area: int | None = None,
    cores: int | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = False,
) -> Result:
    """Apply the saved `model` to the directory `photos`, and write to `out`, as `coseg apply` does."""
    updating.update_model(Path(model).expanduser().absolute(), cores, progress)
    arguments = {"model": model, "photos": photos, "out": out, "min_score": min_score, "min_area": min_area}
    overrides = {**(settings or {}), **{key: value for key, value in arguments.items() if value is not None}}
    return _run_config(configure_run(overrides), cores, progress)


def store_class_command(
    output_directory: Path, command: ClassCommand, cores: int | None, progress: bool
) -> list[str]:
    """Add `command` to the directory's class edits. Return the messages of an update that came first."""
    from coseg.ingest.class_editing import edit_classes
    from coseg.store.corrections import load_class_edits, save_class_edits

    marker, checksum = output_directory / paths.PENDING_CLASS_COMMAND, hash_json(command.to_json())
    # When an interrupted command is repeated, its names must mean what they meant the first time.
    pending = load_optional_json(marker) or {}
    is_repeat = pending.get("command") == checksum
    run_context.check_inputs(configure_rerun(output_directory))
    messages = [] if is_repeat else updating.update_results(output_directory, cores, progress)
    with lock_directory(output_directory):
        if is_repeat:
            edits = ClassEdits.from_json(pending["edits"])
        else:
            edits = edit_classes(load_class_edits(output_directory), Result(output_directory).names, command)
            save_json(marker, {"command": checksum, "edits": edits.to_json()}, durable=True)
        save_class_edits(output_directory, edits)
    return messages


def update_dataset(
    output_directories: Sequence[Path], directory: Path, dataset_format: str, **options: Any
) -> Dataset:
    """Bring the runs up to date, and export them to `directory`. `options` are those of `Result.dataset`."""
    from coseg.dataset_export import export_dataset

    messages = [
        message
        for output_directory in output_directories
        for message in updating.update_results(output_directory, options["cores"], options["progress"])
    ]
    dataset = export_dataset(list(map(Result, output_directories)), directory, dataset_format, **options)
    dataset.notices[:0] = messages
    return dataset


def _run_config(config: Config, cores: int | None, progress: bool) -> Result:
    updating.run_workflow(config, cores, progress)
    return Result(config.out)


def _evaluate_result(result: Result, ground_truth: Path) -> Scores:
    from coseg.evaluation.scoring import RunOutputs, evaluate_run
    from coseg.report.page import publish_scores

    evaluated_run = RunOutputs(result.out, result.image_directory, result.image_records, result.names)
    labelled_paths = {*result.provenance["labelled"], *result.provenance.get("examples", ())}
    # In schema 1, the labels' classes were the run's.
    legacy_ids = {name: class_id for class_id, name in result.names.items() if labelled_paths}
    label_ids = result.provenance.get("label_ids", legacy_ids)
    scores = evaluate_run(evaluated_run, ground_truth, labelled_paths, label_ids)
    publish_scores(result.out, serialise_scores(scores))
    return scores
