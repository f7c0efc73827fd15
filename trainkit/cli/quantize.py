"""The `quantize` command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import trainkit
from trainkit.cli import rendering
from trainkit.cli.flags import MODEL_HELP, AsJson, Base, Device, Fields, Force, columns, option
from trainkit.quantization.settings import METHODS


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    method: Annotated[str, option("NAME", f"One of {', '.join(METHODS)}.")],
    output: Annotated[Path, option("OUT", "The folder to write.", "--output", "-o")],
    bits: Annotated[int | None, option("N", "4 (the default) or 8, for rtn, gptq and awq.")] = None,
    group_size: Annotated[
        int | None, option("N", "Weights that share a scale. Default: 128. 0: per output channel.")
    ] = None,
    symmetric: Annotated[bool, typer.Option("--symmetric", help="Store no zero points.")] = False,
    double_quantize: Annotated[
        bool, typer.Option("--double-quantize", help="Quantize the scales of nf4 or fp4 too.")
    ] = False,
    target_bits: Annotated[
        float | None, option("X", "Mean bits per weight, scales included. The most sensitive layers get 8.")
    ] = None,
    calibration: Annotated[
        str | None, option("FILE", "Calibration text or a table. Default: a run's training data.")
    ] = None,
    calibration_tgt: Annotated[
        str | None, option("FILE", "The translations or replies of --calibration.")
    ] = None,
    eval_file: Annotated[
        str | None, option("FILE", "Compare with the original on this data.", "--eval")
    ] = None,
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
    device: Device = None,
    as_json: AsJson = False,
    force: Force = False,
) -> None:
    """Quantize a model's weights, and report the change in size and quality."""
    report = trainkit.quantize(
        model,
        output,
        method=method,
        bits=bits,
        group_size=group_size,
        symmetric=symmetric,
        double_quantize=double_quantize,
        target_bits=target_bits,
        calibration=calibration,
        calibration_tgt=calibration_tgt,
        eval=eval_file,
        eval_tgt=eval_tgt,
        fields=columns(fields),
        src_lang=src_lang,
        tgt_lang=tgt_lang,
        window=window,
        windows=windows,
        dtype=dtype,
        base=base,
        device=device or "auto",
        force=force,
    )
    rendering.show([json.dumps(report)] if as_json else _report_lines(report))


def _report_lines(report: dict[str, Any]) -> Iterator[str]:
    def change(figures: dict[str, Any], key: str, form: str, unit: float = 1) -> str:
        return " -> ".join(format(figures[f"{key}_{when}"] / unit, form) for when in ("before", "after"))

    layout = "Hugging Face" if report["layout"] == "hf" else "trainkit"
    rows = {
        "Output": f"{report['output']}, a {layout} folder",
        "Size": f"{change(report, 'bytes', ',.2f', 1e6)} MB",
        "Bits a weight": f"{change(report, 'bits', '.2f')} ({report['layer_bits']:.2f} where quantized)",
    }
    if scores := report.get("eval"):
        rows["Perplexity"] = f"{change(scores, 'perplexity', '.3f')}, on {scores['tokens']:,} tokens"
        rows["Divergence"] = (
            f"{scores['divergence']:.4f} nats a token; {scores['agreement']:.1f}% of first guesses agree"
        )
        rows |= {"BLEU": change(scores, "bleu", ".2f")} if "bleu_after" in scores else {}
    return rendering.table(rows)
