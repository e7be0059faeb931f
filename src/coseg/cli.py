"""The `coseg` command."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from coseg import __version__, api
from coseg.config import Config, merge_settings, parse_assignments, read_settings
from coseg.errors import CosegError
from coseg.evaluation.comparison import (
    CLASS_METRIC_NAMES,
    METRIC_NAMES,
    ComparedRun,
    compare_runs,
    serialise_scores,
)
from coseg.io import paths
from coseg.runner import messages, updating
from coseg.runner.job import disable_pixel_limit
from coseg.runner.launcher import Launcher
from coseg.runner.progress import run_with_progress
from coseg.runner.rerun_config import configure_rerun, configure_run, load_settings

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
CoresOption = Annotated[int | None, typer.Option(min=1, help="Cores to use; all by default.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _make_option(text: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False)


# Typer derives the names of options and arguments from the parameters below, so those are public.


@app.callback(invoke_without_command=True)
def show_overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find the objects that recur in a folder of photos, and mask each with a consistent label."""
    if version or not context.invoked_subcommand:
        print(f"coseg {__version__}" if version else context.get_help())
        raise typer.Exit


OutOption = Annotated[Path | None, _make_option("The output folder.", "OUT", "--out", "-o")]
ExportOption = Annotated[
    list[str] | None,
    _make_option(
        "Also write this format, in reruns too; repeatable. `none` turns them off.", "yolo|labelme|none"
    ),
]
WeightsOption = Annotated[Path | None, _make_option("A folder with the networks' weights.", "DIR")]
CacheOption = Annotated[Path | None, _make_option("Share superpixels and features between runs.", "DIR")]
SetOption = Annotated[list[str] | None, _make_option("Change a setting; repeatable.", "KEY=VALUE", "--set")]
AllowMissingOption = Annotated[
    bool, typer.Option("--allow-missing", help="Go on even if most of the last run's photos are missing.")
]
ResetOption = Annotated[bool, typer.Option("--reset", help="Forget the settings of the last run in OUT.")]
MinScoreOption = Annotated[
    str | None, _make_option("Leave out found objects that score less, from 0 to 1.", "S|auto")
]
MinAreaOption = Annotated[int | None, _make_option("Leave out found objects with fewer pixels.", "PIXELS")]
SNAKEMAKE_EPILOG = "Arguments after `--` go to Snakemake, as in `-- --profile slurm`."


def _drop_unset(**flags: object) -> dict[str, object]:
    """Return `flags` without those that the user left out, which are None or False."""
    return {key: value for key, value in flags.items() if value is not None and value is not False}


@app.command("run", epilog=SNAKEMAKE_EPILOG)
def run_cosegmentation(
    context: typer.Context,
    photos: Annotated[Path | None, typer.Argument(help="The photo folder, searched recursively.")] = None,
    out: OutOption = None,
    k: Annotated[
        str | None, _make_option("The number of foregrounds; auto by default.", "N|auto", "-k")
    ] = None,
    labels: Annotated[
        list[str] | None,
        _make_option("Masks, boxes or scribbles for some photos; repeatable. Reruns keep them.", "PATH|none"),
    ] = None,
    examples: Annotated[
        list[str] | None,
        _make_option(
            "Boxes, points or masks of some objects; all else in their photos is unknown. Repeatable.",
            "PATH|none",
        ),
    ] = None,
    shapeless: Annotated[
        str | None, _make_option("What a label file without shapes says of its photo.", "empty|unlabelled")
    ] = None,
    preset: Annotated[str | None, _make_option("The method.", "default|mfc|multigroup")] = None,
    detail: Annotated[
        str | None,
        _make_option("fine adds SAM's proposals and outlines; auto is fine with labels.", "auto|fast|fine"),
    ] = None,
    min_score: MinScoreOption = None,
    min_area: MinAreaOption = None,
    groups: Annotated[str | None, _make_option("How photos form groups.", "folders|complexity|none")] = None,
    drop_noise: Annotated[
        bool | None,
        typer.Option(
            "--drop-noise/--no-drop-noise",
            help="Empty photos whose foreground is in no other group.",
            show_default=False,
        ),
    ] = None,
    export: ExportOption = None,
    seed: Annotated[int | None, _make_option("The seed of every random choice.", "N")] = None,
    weights: WeightsOption = None,
    cache: CacheOption = None,
    config: Annotated[
        Path | None, _make_option("Settings in YAML, or a run's provenance.json.", "FILE")
    ] = None,
    assignments: SetOption = None,
    allow_missing: AllowMissingOption = False,
    reset: ResetOption = False,
    cores: CoresOption = None,
) -> None:
    """Cosegment a folder of photos. A rerun keeps each setting until it is given again."""
    overrides = merge_settings(
        read_settings(config) if config else {},
        parse_assignments(assignments or []),
        _drop_unset(
            photos=photos, out=out, k=k, labels=labels or None, shapeless=shapeless, preset=preset, seed=seed
        ),
        _drop_unset(
            export=export or None, weights=weights, cache=cache, allow_missing=allow_missing, detail=detail
        ),
        _drop_unset(examples=examples or None, min_score=min_score, min_area=min_area),
        {"groups": _drop_unset(by=groups), **_drop_unset(reset=reset)},
        {} if drop_noise is None else {"groups": {"drop_noise": drop_noise}},
    )
    if overrides.get("out") is None:
        raise CosegError("give an output folder with -o: coseg run PHOTOS -o OUT")
    output_directory = Path(overrides["out"]).absolute()
    overrides["photos"] = overrides.get("photos") or load_settings(output_directory).get("photos")
    if overrides["photos"] is None:
        raise CosegError("give the photo folder: coseg run PHOTOS -o OUT")
    _launch_workflow(configure_run(overrides), cores, context.obj)


@app.command("apply", epilog=SNAKEMAKE_EPILOG)
def apply_model(
    context: typer.Context,
    model: Annotated[Path, typer.Argument(help="A run's `model` folder, or its output folder.")],
    photos: Annotated[Path, typer.Argument(help="The photo folder, searched recursively.")],
    out: OutOption = None,
    min_score: MinScoreOption = None,
    min_area: MinAreaOption = None,
    export: ExportOption = None,
    weights: WeightsOption = None,
    cache: CacheOption = None,
    assignments: SetOption = None,
    allow_missing: AllowMissingOption = False,
    reset: ResetOption = False,
    cores: CoresOption = None,
) -> None:
    """Find a finished run's classes in new photos, without learning from them."""
    if out is None:
        raise CosegError("give an output folder with -o: coseg apply MODEL PHOTOS -o OUT")
    flags = _drop_unset(
        export=export or None, weights=weights, cache=cache, allow_missing=allow_missing, reset=reset
    )
    flags |= _drop_unset(min_score=min_score, min_area=min_area)
    if not context.obj:  # Snakemake's arguments may ask for a dry run, or for a cluster
        _print_messages(updating.update_model(model.absolute(), cores, True))
    overrides = merge_settings(
        parse_assignments(assignments or []), flags, {"model": model, "photos": photos, "out": out}
    )
    _launch_workflow(configure_run(overrides), cores, context.obj)


@app.command(
    "classes",
    epilog="Give each class by its id or its name, or as id:ID or name:NAME. "
    f"With no option, list the classes. {SNAKEMAKE_EPILOG}",
)
def edit_classes(
    context: typer.Context,
    out: Annotated[Path, typer.Argument(help="A run's output folder.")],
    rename: Annotated[list[str] | None, _make_option("Rename a class; repeatable.", "CLASS=NAME")] = None,
    merges: Annotated[
        list[str] | None, _make_option("Join classes into the first; repeatable.", "A,B", "--merge")
    ] = None,
    drop: Annotated[list[str] | None, _make_option("Make a class background; repeatable.", "CLASS")] = None,
    cores: CoresOption = None,
) -> None:
    """Rename, merge or drop a run's classes, in every output and in later runs."""
    from coseg.ingest.class_editing import ClassCommand

    out = out.absolute()
    if not (rename or merges or drop):
        names = _load_updated_result(out, cores).names
        print(messages.format_table([{"id": class_id, "name": name} for class_id, name in names.items()]))
        return
    if invalid_renames := [text for text in rename or [] if "=" not in text]:
        raise CosegError(f"--rename takes CLASS=NAME, as in 1=date, not '{invalid_renames[0]}'")
    renames = [text.partition("=")[::2] for text in rename or []]
    command = ClassCommand(renames, [text.split(",") for text in merges or []], drop or [])
    _print_messages(api.store_class_command(out, command, cores, True))
    _launch_workflow(configure_rerun(out), cores, context.obj)


@app.command("review")
def review_in_browser(
    out: Annotated[Path, typer.Argument(help="A run's output folder.")],
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="N", show_default=False, help="The port; any free one by default."
        ),
    ] = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's address.")] = False,
    cores: CoresOption = None,
) -> None:
    """Correct a run in the browser. Each photo that you accept teaches the rest."""
    from coseg.review.server import serve_review

    disable_pixel_limit()
    serve_review(out.absolute(), port, not no_browser, cores)


@app.command("dataset")
def export_dataset(
    outs: Annotated[list[Path], typer.Argument(help="One or more runs' output folders.", metavar="OUT...")],
    dataset_directory: Annotated[
        Path, _make_option("A new folder, or an earlier data set to update.", "DIR", "--out", "-o")
    ],
    dataset_format: Annotated[
        str, _make_option("yolo, coco, cvat, label-studio or cutouts.", "FORMAT", "--format")
    ],
    val: Annotated[
        float | None, _make_option("The share for validation in yolo and coco; 0.2 in a new folder.", "SHARE")
    ] = None,
    only_accepted: Annotated[
        bool, typer.Option("--only-accepted", help="Keep only the photos that you have vouched for.")
    ] = False,
    min_score: MinScoreOption = None,
    min_area: MinAreaOption = None,
    cores: CoresOption = None,
) -> None:
    """Write runs' objects, with their photos, as a data set that stands alone, or add them to one."""
    disable_pixel_limit()
    options: dict[str, Any] = {"val": val, "only_accepted": only_accepted, "cores": cores, "progress": True}
    options |= {"min_score": min_score, "min_area": min_area}
    output_directories = list(map(Path.absolute, outs))
    print(api.update_dataset(output_directories, dataset_directory.absolute(), dataset_format, **options))


@app.command("demo")
def run_demo(
    context: typer.Context,
    out: Annotated[Path, typer.Option("--out", "-o", help="The output folder.")] = Path("coseg-demo"),
    cores: CoresOption = None,
) -> None:
    """Make a small synthetic photo set with ground truth, run it and score it."""
    print(
        "The demo's photos are synthetic: cutouts of scikit-image's sample photographs, pasted on textures."
    )
    config = configure_run({"out": out, "photos": None})
    if _launch_workflow(config, cores, context.obj):
        scores = api.load(out).evaluate(config.out / paths.DEMO / "truth")
        print(f"Against the synthetic truth: mean IoU {scores.miou:.2f}.")


@app.command("evaluate")
def evaluate_run(
    out: Annotated[Path, typer.Argument(help="A run's output folder.")],
    truth: Annotated[Path, typer.Argument(help="Ground truth in any label format.")],
    as_json: JsonOption = False,
) -> None:
    """Score a run's masks, leaving out the photos that it had labels or examples for."""
    disable_pixel_limit()
    scores = _load_updated_result(out).evaluate(truth)
    content = serialise_scores(scores)
    metrics = {name: content[name] for name in (*METRIC_NAMES, "photos")}
    if as_json:
        print(json.dumps(metrics | {name: content[name] for name in (*CLASS_METRIC_NAMES, "matched")}))
        return
    metric_rows = [
        {"figure": name, "value": "null" if value is None else value} for name, value in metrics.items()
    ]
    class_rows = [
        {"true class": name, "foreground": scores.matched[name], "IoU": iou}
        | {"AP50": scores.class_ap50[name], "mask AP": scores.class_mask_ap[name]}
        for name, iou in scores.classes.items()
    ]
    print(messages.format_table(metric_rows), messages.format_table(class_rows), sep="\n\n")


@app.command("compare")
def print_comparison(
    outs: Annotated[list[Path], typer.Argument(help="Runs' output folders.")], as_json: JsonOption = False
) -> None:
    """Tabulate the settings in which runs differ, with their scores and times."""
    runs = []
    for output_directory in outs:
        result = _load_updated_result(output_directory)
        runs.append(ComparedRun(str(output_directory), result.out, result.provenance, len(result.names)))
    rows = compare_runs(runs)
    print(json.dumps(rows) if as_json else messages.format_table(rows))


def _load_updated_result(output_directory: Path, cores: int | None = None) -> api.Result:
    _print_messages(updating.try_update_results(output_directory.absolute(), cores, True))
    return api.Result(output_directory.absolute())


def _print_messages(lines: Sequence[str]) -> None:
    """Standard output is for the command's own result, which may be JSON."""
    for line in lines:
        print(line, file=sys.stderr)


def _launch_workflow(config: Config, cores: int | None, snakemake_args: Sequence[str]) -> bool:
    is_finished = run_with_progress(Launcher(config, cores, snakemake_args))
    # With arguments such as `--dag`, standard output is Snakemake's.
    if is_finished and (not snakemake_args or messages.has_new_results(config.out)):
        print(*messages.format_run_summary(config), sep="\n")
    else:
        print("Snakemake has ended" + "; the results are current" * is_finished + ".", file=sys.stderr)
    return is_finished


def main() -> None:
    arguments = sys.argv[1:]
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        exit_status = app(
            arguments[:separator_index],
            prog_name="coseg",
            standalone_mode=False,
            obj=arguments[separator_index + 1 :],
        )
    except (CosegError, OSError) as error:
        sys.exit(f"coseg: {error}")
    except typer.TyperException as error:
        print(f"coseg: {error.format_message()}", file=sys.stderr)
        exit_status = 2
    if exit_status == 130:
        print("coseg: interrupted; the same command goes on from here", file=sys.stderr)
    sys.exit(exit_status)
