"""Export the results of output directories as a data set."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from coseg.api import Result
from coseg.config import parse_min_area, parse_min_score
from coseg.core.classes import ClassEdits, parse_id_keys
from coseg.core.settings import MinScore
from coseg.errors import CosegError
from coseg.formats.datasets import Dataset, write_dataset
from coseg.formats.datasets.source import Source
from coseg.formats.datasets.thresholds import ThresholdRequest
from coseg.io.paths import MODEL
from coseg.store.saved_model import read_model_description
from coseg.store.state import relocate_paths


def export_dataset(
    results: Sequence[Result],
    directory: Path,
    dataset_format: str,
    *,
    val: float | None,
    only_accepted: bool,
    cores: int | None,
    progress: bool,
    min_score: MinScore | None = None,
    min_area: int | None = None,
) -> Dataset:
    """Create the data set in `directory` from `results`, which are up to date, or add them to it."""
    thresholds = ThresholdRequest(
        None if min_score is None else parse_min_score(min_score),
        None if min_area is None else parse_min_area(min_area),
    )
    distinct_results = {result.out.resolve(): result for result in results}.values()
    sources = [_build_source(result, only_accepted) for result in distinct_results]
    for source, result in zip(sources, distinct_results, strict=True):
        source.origin = _find_origin(result)
    if not any(source.selected_paths for source in sources):
        names = " or ".join(str(result.out) for result in distinct_results)
        raise CosegError(f"no photo of {names} is labelled or accepted; leave out --only-accepted")
    with ExitStack() as stack:
        for source in sources:
            stack.enter_context(source)
        return write_dataset(sources, directory, dataset_format, val, thresholds, cores, progress)


def _build_source(result: Result, only_accepted: bool) -> Source:
    paths = {image.path for image in result.image_records if not image.problem}
    if only_accepted:
        paths &= set(result.provenance["labelled"]).difference(result.provenance.get("drafts", ()))
    corrections = result.provenance.get("corrections")
    return Source(
        result.out,
        result.image_directory,
        result.image_records,
        paths,
        result.names,
        result.class_fingerprints,
        _build_class_aliases(result),
        ClassEdits.from_json(corrections["classes"]) if corrections else ClassEdits(),
        is_applied=bool(result.provenance["config"].get("model")),
        labelled_paths=set(result.provenance["labelled"]),
        example_paths=set(result.provenance.get("examples", ())),
        min_score=result.provenance.get("min_score", 0.0),
        min_area=result.provenance["config"].get("min_area", 0),
    )


def _build_class_aliases(result: Result) -> dict[int, str]:
    """Return `Source.class_aliases`. A class that a review added to an `apply` directory has none."""
    try:
        model = read_model_description(result.out / MODEL)
    except CosegError, OSError:
        return {}
    applied_classes = result.provenance.get("model_classes")
    class_ids = parse_id_keys(applied_classes["names"]) if applied_classes else result.names
    return {class_id: f"model:{model.arrays_sha256[:16]}:{class_id}" for class_id in class_ids}


def _find_origin(result: Result) -> Source | None:
    """Return the finished run at the path from which `result` got its model, if there is one."""
    config = result.provenance["config"]
    if config.get("model"):
        with suppress(CosegError, OSError):
            model_path = relocate_paths(config, result.out, result.provenance.get("inputs", {}))["model"]
            output_directory = read_model_description(Path(model_path)).directory.parent
            return _build_source(Result(output_directory), only_accepted=False)
    return None
