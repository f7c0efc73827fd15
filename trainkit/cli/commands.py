"""The commands. Each imports its function when it runs, so that `--help` stays quick."""

import json
import logging
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import trainkit
from trainkit.cli import rendering
from trainkit.cli.flags import (
    MODEL_HELP,
    AsJson,
    BackendName,
    Base,
    ComputeType,
    Device,
    Fields,
    Force,
    Model,
    as_overrides,
    columns,
    given,
    listed,
    merge_parameters,
    option,
    with_decoding_flags,
)
from trainkit.config.sections.inference import CHAT_KEYS
from trainkit.errors import UserError
from trainkit.merging.methods import METHODS as MERGE_METHODS
from trainkit.quantization.settings import METHODS as QUANTIZE_METHODS

logger = logging.getLogger(__name__)

_KEYS_AS_FLAGS = {"ignore_unknown_options": True}

RecipeFile = Annotated[Path, option("RECIPE", "The recipe's YAML file.", "--config", "-c")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides, as in training.train_steps=50."),
]
CometModel = Annotated[
    str | None, option("MODEL", "COMET's model: a name on the hub, a folder or a .ckpt file.")
]
CometProgram = Annotated[str | None, option("FILE", "COMET's comet-score. Default: the one on PATH.")]
CometBatchSize = Annotated[int | None, option("N", "Lines that COMET scores together. Default: 16.")]
CometDevice = Annotated[str | None, option("NAME", "Where COMET runs: cpu (the default) or cuda.")]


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


def _api_options(ctx: typer.Context, *handled: str) -> dict[str, Any]:
    """The given flags, as keyword arguments of the API function. The command passes `handled` itself."""
    options = ctx.params | {"fields": columns(ctx.params.get("fields"))}
    return {name: value for name, value in given(options).items() if name not in ("as_json", *handled)}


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
    port: Annotated[int, option("N", "0 finds a free one.")] = 29400,
    host: Annotated[
        str, option("ADDRESS", "The address at which the nodes reach this machine.")
    ] = "127.0.0.1",
) -> None:
    """Serve the rendezvous of an elastic job, so that it survives the loss of any node."""
    trainkit.serve_rendezvous(port, host=host)


@app.command(context_settings=_KEYS_AS_FLAGS)
def check(config: RecipeFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """List all of a recipe's errors, or show the run that it resolves to. Convert one of OpenNMT-py's."""
    from trainkit.cli.check import show_check

    show_check(config, as_overrides(overrides), as_json=as_json)


@app.command(context_settings=_KEYS_AS_FLAGS)
def preview(
    config: RecipeFile,
    overrides: Overrides = None,
    count: Annotated[int, option("N", "How many examples.", "-n", "--count")] = 5,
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
    n_sample: Annotated[int | None, option("N", "Lines of each corpus to read.")] = None,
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
    src: Annotated[str | None, option("FILE", "The input. Default: standard input.")] = None,
    tgt: Annotated[str | None, option("FILE", "Score these translations, in place of writing any.")] = None,
    output: Annotated[
        str | None, option("FILE", "Default: standard output. FILE.jsonl gets whole rows.", "--output", "-o")
    ] = None,
    config: Annotated[Path | None, option("FILE", "Read these options from YAML.", "--config", "-c")] = None,
    document: Annotated[
        bool, typer.Option("--document", help="Keep the layout, placeholders, URLs and tags of the text.")
    ] = False,
    glossary: Annotated[
        str | None, option("FILE", "Terms, each with the translation that it must get.")
    ] = None,
    ensemble: Annotated[
        list[str] | None, option("MODEL", "Decode together with this model. Repeatable.")
    ] = None,
    avg_raw_probs: Annotated[
        bool,
        typer.Option("--avg-raw-probs", help="An ensemble averages probabilities, not their logarithms."),
    ] = False,
    report_align: Annotated[
        bool, typer.Option("--report-align", help="Follow each translation with its word alignment.")
    ] = False,
    fields: Fields = None,
    base: Base = None,
    backend: BackendName = None,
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
        hint = "name one, and others with --ensemble. The input comes from --src FILE or standard input"
        raise UserError(f"{named} are named as the model; {hint}")
    paths = {"model_path": next(iter(models), None), "src": src, "tgt": tgt, "output": output, "base": base}
    flags = {
        **paths,
        "backend": backend,
        "device": device,
        "compute_dtype": compute_dtype,
        "fields": columns(fields),
        "document": document or None,
        "glossary": glossary,
        "ensemble": ensemble,
        "avg_raw_probs": avg_raw_probs or None,
        "report_align": report_align or None,
        **decoding,
    }
    predict_files(config, eole_flags, given(flags), force=force)


@app.command()
@partial(with_decoding_flags, keys=CHAT_KEYS)
def chat(
    model: Model,
    base: Base = None,
    backend: BackendName = None,
    device: Device = None,
    compute_dtype: ComputeType = None,
    **decoding: Any,
) -> None:
    """Talk to a model in the terminal."""
    from trainkit.cli.chat import converse

    options = {"base": base, "backend": backend, "device": device, "compute_dtype": compute_dtype}
    converse(trainkit.Chat(model, **given(options | decoding)))


@app.command()
def serve(
    ctx: typer.Context,
    model: Model,
    host: Annotated[str, option("ADDRESS", "Any but a loopback address needs --api-key.")] = "127.0.0.1",
    port: Annotated[int, option("N", "0 finds a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="TRAINKIT_API_KEY", help="Clients' bearer token.")
    ] = None,
    adapter: Annotated[
        list[str] | None, option("NAME=PATH", "An adapter of MODEL, to serve under NAME. It may be repeated.")
    ] = None,
    served_model_name: Annotated[
        str | None, option("NAME", "What clients call MODEL. Default: MODEL.")
    ] = None,
    max_model_len: Annotated[
        int | None, option("N", "The most tokens in a prompt and its reply. Default: the model's context.")
    ] = None,
    max_num_seqs: Annotated[int, option("N", "The most outputs that are written at once.")] = 64,
    max_requests: Annotated[int, option("N", "The most requests that run or wait.")] = 256,
    base: Base = None,
    backend: BackendName = None,
    device: Device = None,
    compute_dtype: ComputeType = None,
) -> None:
    """Serve a model with OpenAI's API, or a translation model at /translate."""
    adapters = {name: path for name, _, path in (each.partition("=") for each in adapter or ())}
    if len(adapters) < len(adapter or ()) or not all([*adapters, *adapters.values()]):
        raise UserError("write each --adapter as NAME=PATH, with a name of its own")
    trainkit.serve(adapters=adapters, **_api_options(ctx, "adapter"))


@app.command()
@with_decoding_flags
def evaluate(
    model: Model,
    src: Annotated[str | None, option("FILE", "The sources, a language model's text, or a table.")] = None,
    tgt: Annotated[str | None, option("FILE", "The translation or reply for each line.")] = None,
    metrics: Annotated[
        str | None,
        option("LIST", "Some of bleu,chrf,ter (a translation's default), comet, rewards, or none."),
    ] = None,
    tasks: Annotated[
        str | None, option("LIST", "Tasks of lm-evaluation-harness to run, in place of --src.")
    ] = None,
    limit: Annotated[int | None, option("N", "Run only each task's first N examples.")] = None,
    include_path: Annotated[str | None, option("FOLDER", "A folder of your own tasks.")] = None,
    num_fewshot: Annotated[int | None, option("N", "Examples in each prompt. Default: the task's.")] = None,
    window: Annotated[
        int | None, option("N", "Score running text in windows of N tokens, not by line.")
    ] = None,
    windows: Annotated[
        int | None, option("N", "Score only the first N windows (of 512 tokens, if unset).")
    ] = None,
    fields: Fields = None,
    base: Base = None,
    backend: BackendName = None,
    device: Device = None,
    compute_dtype: ComputeType = None,
    comet_model: CometModel = None,
    comet_program: CometProgram = None,
    comet_batch_size: CometBatchSize = None,
    comet_device: CometDevice = None,
    as_json: AsJson = False,
    **decoding: Any,
) -> None:
    """Score a model on a file, exactly as validation does, or on tasks of lm-evaluation-harness."""
    from trainkit.runs.metrics import to_json

    shared = given({"base": base, "backend": backend, "device": device, "compute_dtype": compute_dtype})
    of_file = given({"src": src, "tgt": tgt, "window": window, "windows": windows, "fields": columns(fields)})
    of_file |= given(
        {"metrics": None if metrics is None else [each for each in listed(metrics) if each != "none"]}
    )
    of_file |= given({"comet_model": comet_model, "comet_program": comet_program})
    of_file |= given({"comet_batch_size": comet_batch_size, "comet_device": comet_device})
    of_tasks = given({"limit": limit, "include_path": include_path, "num_fewshot": num_fewshot})
    if tasks is None and src is None:
        raise UserError("name a file to score with --src, or tasks with --tasks")
    if unused := next(iter(of_tasks if tasks is None else of_file), None):
        where = "only with" if tasks is None else "only without"
        raise UserError(f"--{unused.replace('_', '-')} goes {where} --tasks; leave it out")
    if tasks is None:
        row = trainkit.evaluate(model, **of_file, **shared, **given(decoding))
        rendering.show([to_json(row)] if as_json else rendering.score_lines(row))
        return
    from trainkit.cli.task_table import task_lines

    scores = trainkit.evaluate_tasks(model, listed(tasks), **of_tasks, **shared, **given(decoding))
    rendering.show([to_json(scores)] if as_json else task_lines(scores))


@app.command()
def score(
    ctx: typer.Context,
    hyp: Annotated[list[str], option("FILE", "A system's outputs. Later ones are tested against the first.")],
    ref: Annotated[list[str] | None, option("FILE", "The references. It may be repeated.")] = None,
    src: Annotated[str | None, option("FILE", "The sources, for COMET or a metric in Python.")] = None,
    tgt_lang: Annotated[str | None, option("CODE", "Picks BLEU's tokenizer. Default: by the script.")] = None,
    metrics: Annotated[
        str,
        option(
            "LIST",
            "Of bleu, chrf, ter, comet, comet-kiwi, xcomet, exact_match, final_number and FILE.py:NAME.",
        ),
    ] = "bleu,chrf,ter",
    lowercase: Annotated[bool, typer.Option("--lowercase", help="Ignore case in BLEU and chrF.")] = False,
    tokenize: Annotated[str | None, option("NAME", "sacreBLEU's tokenizer for BLEU, such as none.")] = None,
    comet_model: CometModel = None,
    comet_program: CometProgram = None,
    comet_batch_size: CometBatchSize = None,
    comet_device: CometDevice = None,
    as_json: AsJson = False,
) -> None:
    """Score existing outputs, and test whether systems differ."""
    from trainkit.cli.score_table import system_lines

    scores = trainkit.score(ref, hyp, metrics=listed(metrics), **_api_options(ctx, "ref", "hyp", "metrics"))
    rendering.show([json.dumps(scores)] if as_json else system_lines(scores))


@app.command("filter", context_settings=_KEYS_AS_FLAGS)
def filter_corpora(
    config: RecipeFile,
    output: Annotated[Path, option("FOLDER", "The folder to write.", "--output", "-o")],
    overrides: Overrides = None,
    test: Annotated[
        list[str] | None, option("FILE", "Lines that must not be trained on. It may be repeated.")
    ] = None,
    model: Annotated[
        str | None, option("MODEL", "A translation model, to find misaligned pairs.", "--model")
    ] = None,
    min_gain: Annotated[
        float | None,
        option("X", "How much a source must help that model, as a share of the usual. Default: 0.25."),
    ] = None,
    src_lang: Annotated[
        str | None, option("LIST", "As in en. Default: each corpus's usual language.")
    ] = None,
    tgt_lang: Annotated[str | None, option("LIST", "The same for the targets.")] = None,
    skip: Annotated[
        str | None, option("LIST", "Rules to leave out: empty, leak, duplicate, language, numbers.")
    ] = None,
    device: Device = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Write a recipe's corpora without duplicates, leaks, wrong languages and misaligned pairs."""
    from trainkit.cli.filter_summary import filter_lines

    lists: dict[str, Any] = {
        key: listed(each)
        for key, each in given({"src_lang": src_lang, "tgt_lang": tgt_lang, "skip": skip}).items()
    }
    options = given({"test": test, "model": model, "min_gain": min_gain, "device": device}) | lists
    report = trainkit.filter(config, output, as_overrides(overrides), force=force, **options)
    rendering.show([json.dumps(report)] if as_json else filter_lines(report))


@app.command()
def merge(
    ctx: typer.Context,
    models: Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=MODEL_HELP)] = None,
    output: Annotated[Path | None, option("OUT", "The folder to write.", "--output", "-o")] = None,
    method: Annotated[
        str | None, option("NAME", f"One of {', '.join(MERGE_METHODS)}. Default: linear.")
    ] = None,
    config: Annotated[
        Path | None, option("FILE", "A merge recipe, in mergekit's YAML.", "--config", "-c")
    ] = None,
    base: Annotated[str | None, option("MODEL", "The model that the others were fine-tuned from.")] = None,
    weights: Annotated[str | None, option("LIST", "One for each model, as in 1,2. Default: 1 each.")] = None,
    density: Annotated[
        str | None, option("LIST", "The fraction of each task vector to keep: one value, or one per model.")
    ] = None,
    t: Annotated[float | None, option("X", "slerp: 0 is the base and 1 the other model.", "--t")] = None,
    normalize: Annotated[bool | None, typer.Option(help="Divide by the sum of the weights.")] = None,
    parameter: Annotated[
        list[str] | None, option("NAME=LIST", "Another parameter, as in lambda=0.8.", "--parameter", "-p")
    ] = None,
    last: Annotated[int | None, option("N", "Average the last N checkpoints of a run.")] = None,
    extract_lora: Annotated[
        int | None, option("RANK", "Write the model's difference from --base as an adapter.")
    ] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Pick weights and densities by loss on --src.")
    ] = False,
    src: Annotated[
        list[str] | None, option("FILE", "Validation data for --search. It may be repeated.")
    ] = None,
    tgt: Annotated[list[str] | None, option("FILE", "The translations or replies of each --src.")] = None,
    metrics: Annotated[
        str | None, option("NAME", "A metric or reward for --search to maximize, in place of the loss.")
    ] = None,
    budget: Annotated[int | None, option("N", "How many merges --search may try. Default: 20.")] = None,
    fields: Fields = None,
    window: Annotated[int | None, option("N", "Score --src as running text, in windows of N tokens.")] = None,
    dtype: Annotated[str | None, option("NAME", "fp32, bf16 or fp16. Default: the inputs' widest.")] = None,
    tokenizer: Annotated[
        str | None, option("SOURCE", "Align embeddings to the vocabulary of: union, base or a model.")
    ] = None,
    chat_template: Annotated[
        str | None, option("NAME", "auto, alpaca, chatml, exaone, llama3, mistral, or Jinja text.")
    ] = None,
    seed: Annotated[int | None, option("N", "For the random methods. Default: 0.")] = None,
    allow_mismatch: Annotated[
        bool, typer.Option("--allow-mismatch", help="Merge models whose settings differ, under the base's.")
    ] = False,
    backend: BackendName = None,
    device: Device = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything, and print the sources of each tensor.")
    ] = False,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Merge models, average a run's checkpoints, or extract a LoRA adapter."""
    named = given({"weight": weights, "density": density, "t": t, "normalize": normalize})
    pairs = [f"{name}={value}" for name, value in named.items()]
    options = _api_options(ctx, "weights", "density", "t", "normalize", "parameter")
    report = trainkit.merge(parameters=merge_parameters([*pairs, *(parameter or ())]), **options)
    lines = rendering.merge_plan_lines(report) if dry_run else [report["output"]]
    rendering.show([json.dumps(report)] if as_json else lines)


@app.command()
def quantize(
    ctx: typer.Context,
    model: Model,
    method: Annotated[str, option("NAME", f"One of {', '.join(QUANTIZE_METHODS)}.")],
    output: Annotated[Path, option("OUT", "The folder to write.", "--output", "-o")],
    bits: Annotated[
        int | None, option("N", "2, 3, 4 (the default) or 8, for rtn, gptq, awq and tuned.")
    ] = None,
    group_size: Annotated[
        int | None, option("N", "Weights that share a scale. Default: 128. 0: per output channel.")
    ] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Store no zero points.")] = False,
    double_quantize: Annotated[
        bool, typer.Option("--double-quantize", help="Quantize the scales of nf4 or fp4 too.")
    ] = False,
    target_bits: Annotated[
        float | None, option("X", "Mean bits per weight, scales included. Sensitive layers get more.")
    ] = None,
    lm_head: Annotated[
        bool, typer.Option("--lm-head", help="Round the output layer too, to 8 bits, for faster decoding.")
    ] = False,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Rotate the residual stream first. It unties the output layer.")
    ] = False,
    effort: Annotated[
        int | None, option("N", "For tuned: each block's passes over the calibration data. Default: 4.")
    ] = None,
    calibration: Annotated[
        str | None, option("FILE", "Calibration text or a table. Default: a run's data, or the model's own.")
    ] = None,
    calibration_tgt: Annotated[
        str | None, option("FILE", "The translations or replies of --calibration.")
    ] = None,
    eval: Annotated[str | None, option("FILE", "Compare with the original on this data.")] = None,
    eval_tgt: Annotated[str | None, option("FILE", "The translations or replies of --eval.")] = None,
    fields: Fields = None,
    src_lang: Annotated[
        str | None, option("NAME", "The sources' language, for a multilingual model.")
    ] = None,
    tgt_lang: Annotated[str | None, option("NAME", "The translations' language.")] = None,
    window: Annotated[int | None, option("N", "Tokens in a window of either file. Default: 512.")] = None,
    windows: Annotated[int | None, option("N", "The number of windows to read. Default: 32.")] = None,
    dtype: Annotated[
        str | None, option("NAME", "The dtype of unquantized weights. Default: as it is stored.")
    ] = None,
    base: Base = None,
    backend: BackendName = None,
    device: Device = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Quantize a model's weights, and report the change in size and quality."""
    report = trainkit.quantize(**_api_options(ctx))
    rendering.show([json.dumps(report)] if as_json else rendering.quantize_lines(report))


@app.command()
def export(
    ctx: typer.Context,
    model: Model,
    output: Annotated[Path, option("OUT", "The folder to write, or the GGUF file.", "--output", "-o")],
    format: Annotated[
        str, option("NAME", "hf, gguf or ctranslate2: the full model. peft or gguf-lora: the adapter alone.")
    ] = "hf",
    dtype: Annotated[
        str | None,
        option("NAME", "fp32, bf16 or fp16; for gguf also q8_0, q4_k_m or q4_0, and for ctranslate2 int8."),
    ] = None,
    base: Base = None,
    backend: BackendName = None,
    original_base: Annotated[
        bool, typer.Option("--original-base", help="Merge a QLoRA adapter into the unquantized weights.")
    ] = False,
    push_to_hub: Annotated[
        str | None, option("NAME", "Also upload it, with a model card, to this repository of the hub.")
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Create the repository as public, or upload to a public one.")
    ] = False,
    force: Force = False,
) -> None:
    """Write a model for transformers, llama.cpp or CTranslate2, or an adapter for PEFT."""
    rendering.show([str(trainkit.export(**_api_options(ctx)))])


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="Run folders, finished or still going.")],
    output: Annotated[str, option("FILE.html", "The page to write.", "--output", "-o")] = "report.html",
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
