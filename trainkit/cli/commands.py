"""The commands. Each imports its function when it runs, so that `--help` stays quick."""

import json
import logging
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import trainkit
from trainkit.cli import rendering
from trainkit.cli.eole import as_overrides
from trainkit.cli.flags import (
    MODEL_HELP,
    AsJson,
    Base,
    ComputeType,
    Device,
    Fields,
    Force,
    columns,
    given,
    with_decoding_flags,
)
from trainkit.cli.merge import merge
from trainkit.cli.quantize import quantize
from trainkit.errors import UserError

logger = logging.getLogger(__name__)

_KEYS_AS_FLAGS = {"ignore_unknown_options": True}

RecipeFile = Annotated[Path, typer.Option("--config", "-c", metavar="RECIPE", help="The recipe's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides, as in training.train_steps=50."),
]


def _hide_switch_metavars(parameters: list[Any]) -> list[Any]:
    """`--help` would show a switch as `--force <bool>`, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a model or file flag that is repeated, whose first value typer would silently drop."""
        flags = [each.partition("=")[0] for each in args]
        for parameter in self.params:
            names_file = (
                parameter.name in ("model_path", "base", "config", "output") or parameter.metavar == "FILE"
            )
            if names_file and not parameter.multiple and sum(map(flags.count, parameter.opts)) > 1:
                raise UserError(f"{parameter.opts[0]} is given more than once, but takes one; keep one")
        return super().parse_args(ctx, args)

    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_metavars(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_switch_metavars(super().get_params(ctx))


app = typer.Typer(
    cls=_Group,
    help="Train transformers from a YAML recipe: one recipe, any hardware, the same model.",
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        rendering.show([f"trainkit {version('trainkit')}"])
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings=_KEYS_AS_FLAGS)
def train(
    config: RecipeFile,
    overrides: Overrides = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="At the end, show where a step's time went.")
    ] = False,
    profile_layers: Annotated[
        bool, typer.Option("--profile-layers", help="As --profile, and for each layer.")
    ] = False,
    profile_trace: Annotated[
        int, typer.Option(metavar="N", min=0, help="As --profile, and save a Chrome trace of N steps.")
    ] = 0,
) -> None:
    """Train a recipe. Run the same command again to resume it."""
    asked = {
        "profile": profile or bool(profile_trace),
        "profile_layers": profile_layers,
        "profile_trace_steps": profile_trace,
    }
    profiling = [f"training.{key}={value}" for key, value in asked.items() if value]
    trainkit.train(config, [*as_overrides(overrides), *profiling])


@app.command()
def rendezvous(
    port: Annotated[int, typer.Option(metavar="N", help="0 finds a free one.")] = 29400,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address at which the nodes reach this machine.")
    ] = "127.0.0.1",
) -> None:
    """Serve the rendezvous of an elastic job, so that it survives the loss of any node."""
    trainkit.serve_rendezvous(port, host=host)


@app.command(context_settings=_KEYS_AS_FLAGS)
def check(config: RecipeFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List all of a recipe's errors, or show the run that it resolves to."""
    plan = trainkit.check(config, as_overrides(overrides))
    rendering.show([json.dumps(plan)] if as_json else rendering.plan_lines(plan))


@app.command(context_settings=_KEYS_AS_FLAGS)
def preview(
    config: RecipeFile,
    overrides: Overrides = None,
    count: Annotated[int, typer.Option("-n", "--count", metavar="N", help="How many examples.")] = 5,
    as_json: AsJson = False,
) -> None:
    """Show examples as the model sees them, and how many are dropped."""
    shown = trainkit.preview(config, as_overrides(overrides), count=count)
    rendering.show([json.dumps(shown)] if as_json else rendering.preview_lines(shown))


@app.command("build_vocab", hidden=True, context_settings=_KEYS_AS_FLAGS)
@app.command("build-vocab", context_settings=_KEYS_AS_FLAGS)
def build_vocab(
    config: RecipeFile,
    overrides: Overrides = None,
    n_sample: Annotated[int | None, typer.Option(metavar="N", help="Lines of each corpus to read.")] = None,
    force: Force = False,
    num_threads: Annotated[int | None, typer.Option(hidden=True)] = None,
) -> None:
    """Train a missing SentencePiece model, and build the vocabulary."""
    if num_threads is not None:
        logger.warning("num_threads has no effect: training.num_workers processes count the tokens")
    sample = [] if n_sample is None else [f"n_sample={n_sample}"]
    rendering.show(map(str, trainkit.build_vocab(config, [*as_overrides(overrides), *sample], force=force)))


@app.command(context_settings=_KEYS_AS_FLAGS)
@with_decoding_flags
def predict(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    src: Annotated[
        str | None, typer.Option(metavar="FILE", help="The input. Default: standard input.")
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="FILE", help="Default: standard output.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", metavar="FILE", help="Read these options from YAML.")
    ] = None,
    fields: Fields = None,
    base: Base = None,
    device: Device = None,
    compute_dtype: ComputeType = None,
    force: Force = False,
    model_path: Annotated[str | None, typer.Option(hidden=True)] = None,
    gpu: Annotated[int | None, typer.Option(hidden=True)] = None,
    **decoding: Any,
) -> None:
    """Translate, continue or answer each line or row of the input."""
    from trainkit.cli.predict import predict_files

    models = [*takewhile(lambda each: not each.startswith("-"), arguments or ())]
    eole_flags = as_overrides((arguments or [])[len(models) :]) + [f"gpu={gpu}"] * (gpu is not None)
    models += [model_path] if model_path else []
    if len(models) > 1:
        named = " and ".join(f"`{each}`" for each in models)
        hint = "name one, as ensembles are not offered. The input comes from --src FILE or standard input"
        raise UserError(f"{named} are named as the model; {hint}")
    paths = {"model_path": next(iter(models), None), "src": src, "output": output, "base": base}
    flags = {
        **paths,
        "device": device,
        "compute_dtype": compute_dtype,
        "fields": columns(fields),
        **decoding,
    }
    predict_files(config, eole_flags, given(flags), force=force)


@app.command()
@with_decoding_flags
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    src: Annotated[
        str, typer.Option(metavar="FILE", help="The sources, a language model's text, or a table.")
    ],
    tgt: Annotated[
        str | None, typer.Option(metavar="FILE", help="The translation or reply for each line.")
    ] = None,
    metrics: Annotated[
        str | None, typer.Option(metavar="LIST", help="Some of bleu,chrf,ter (the default), or none.")
    ] = None,
    window: Annotated[
        int | None, typer.Option(metavar="N", help="Score running text in windows of N tokens, not by line.")
    ] = None,
    windows: Annotated[
        int | None,
        typer.Option(metavar="N", help="Score only the first N windows (of 512 tokens, if unset)."),
    ] = None,
    fields: Fields = None,
    base: Base = None,
    device: Device = None,
    compute_dtype: ComputeType = None,
    as_json: AsJson = False,
    **decoding: Any,
) -> None:
    """Score a model on a file, exactly as validation does."""
    from trainkit.runs.metrics import to_json

    names = None if metrics is None else [name.strip() for name in metrics.split(",") if name != "none"]
    options = {"window": window, "windows": windows, "fields": columns(fields), "base": base, **decoding}
    options |= {"device": device, "compute_dtype": compute_dtype}
    row = trainkit.evaluate(model, src, tgt, metrics=names, **given(options))
    rendering.show([to_json(row)] if as_json else rendering.score_lines(row))


app.command()(merge)
app.command()(quantize)


@app.command()
def export(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="The folder to write, or the GGUF file.")
    ],
    format: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="hf, gguf or ctranslate2: the full model. peft: the adapter alone."
        ),
    ] = "hf",
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="fp32, bf16 or fp16; for gguf also q8_0 or q4_0, and for ctranslate2 int8."
        ),
    ] = None,
    base: Base = None,
    original_base: Annotated[
        bool, typer.Option("--original-base", help="Merge a QLoRA adapter into the unquantized weights.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a model for transformers, llama.cpp or CTranslate2, or an adapter for PEFT."""
    options = {"dtype": dtype, "base": base, "original_base": original_base, "force": force}
    rendering.show([str(trainkit.export(model, output, format=format, **given(options)))])


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders, finished or still going.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The page to write.")
    ] = Path("report.html"),
    force: Force = False,
) -> None:
    """Write an HTML report of a run's curves, data and samples, or compare several runs."""
    rendering.show([str(trainkit.report(runs, output, force=force))])


@app.command()
def init(
    template: Annotated[
        str | None, typer.Argument(metavar="NAME", help="A shipped recipe. Without one, they are listed.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Argument(metavar="FOLDER", help="Where to put it. Default: the recipe's name.")
    ] = None,
    force: Force = False,
) -> None:
    """List the shipped recipes, or copy one."""
    from trainkit.api.init import templates

    if template is None:
        rendering.show(rendering.table(templates()))
    else:
        rendering.show(rendering.next_steps(trainkit.init(template, folder, force=force)))


@app.command()
def schema() -> None:
    """Print the recipe's JSON Schema, for editors."""
    rendering.show([json.dumps(trainkit.schema(), indent=2)])


for _registered in app.registered_commands:
    _registered.cls = _Command
