"""The logits and greedy text of published models, beside those of transformers."""

import argparse
from typing import Any

from benchmarks.bench import Bench

MODELS = (
    "EleutherAI/pythia-70m",
    "ibm-granite/granite-3.1-1b-a400m-instruct",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "facebook/bart-large-cnn",
)
PROMPTS = (
    "The capital of France is",
    "translate English to German: Two men are standing in front of a tall building.",
    "summarize: The bridge was closed on Monday after a lorry hit one of its piers, and reopened on Friday.",
    "In 1969, 3 astronauts",
    "A dog runs past the building .",
)
NEW_TOKENS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL", help="hub names or folders")


def run(args: argparse.Namespace, bench: Bench) -> dict[str, Any]:
    (bench.scratch / "prompts").write_text("\n".join(PROMPTS), encoding="utf-8")
    figures = {}
    for name in args.models:
        figures[name] = found = _compare(name, _our_texts(bench, name))
        logits = f"logits within {found['difference']:.1e} (largest {found['largest']:.0f})"
        texts = f"{found['same_texts']} of {len(PROMPTS)} texts are the same"
        print(f"{name}  {found['backend']}  {logits}  {texts}", flush=True)
    return figures


def _our_texts(bench: Bench, name: str) -> list[str]:
    greedy = "--raw", "--beam-size", "1", "--min-length", "0", "--max-length", str(NEW_TOKENS), "--force"
    bench.measure(bench.trainkit, "predict", name, "--src", "prompts", "--output", "texts", *greedy)
    lines = (bench.scratch / "texts").read_text(encoding="utf-8").splitlines()
    return [line.replace("｟newline｠", "\n").strip() for line in lines]


def _compare(name: str, texts: list[str]) -> dict[str, Any]:
    """The logits are those of each prompt with the text that transformers writes for it, in fp32."""
    import torch
    import transformers

    from trainkit.formats.model_folder import read_model
    from trainkit.formats.opening import open_model
    from trainkit.records import Batch

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    stored = open_model(name)
    ours, translates = read_model(stored, torch.device("cpu")), bool(stored.description.architecture.encoder)
    auto_class = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    theirs = auto_class.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs.generation_config.update(min_length=0, num_beams=1, do_sample=False)
    same, difference, largest = 0, 0.0, 0.0
    for prompt, text in zip(PROMPTS, texts, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        source = inputs.input_ids[0].tolist()
        with torch.no_grad():
            ids = theirs.generate(**inputs, max_new_tokens=NEW_TOKENS)
            expected = (theirs(**inputs, decoder_input_ids=ids) if translates else theirs(ids)).logits[0]
            found = ours.lm_head.logits(
                ours(Batch.of(ids.tolist(), ids.tolist(), [source] * translates or None))
            )
        written = ids[0] if translates else ids[0, len(source) :]
        same += tokenizer.decode(written, skip_special_tokens=True).strip() == text
        difference = max(difference, float((found - expected).abs().max()))
        largest = max(largest, float(expected.abs().max()))
    return {"backend": stored.backend, "difference": difference, "largest": largest, "same_texts": same}
