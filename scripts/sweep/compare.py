"""One type's trial: a step through trainkit, and the same step in a plain loop over single examples."""

import json
import string
from dataclasses import dataclass
from random import Random

import numpy as np
import tokenizers
import torch
import transformers
import yaml
from safetensors.torch import load_file
from torch.nn import functional

import trainkit
from sweep.tiny import tiny_model
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.generation.generator import Generator
from trainkit.generation.request import Request, SamplingParams
from trainkit.records import IGNORED
from trainkit.seeds import derive_seed

VOCABULARY = 320
TOLERANCE = 1e-4
SEED, RATE = 7, 0.1
_LENGTHS = (17, 3, 9, 5)


@dataclass(frozen=True)
class Outcome:
    """`verdict` is `matches`, `refused`, `unbuilt` or `wrong`."""

    verdict: str
    detail: str


def write_base(folder, name, **changes):
    """Saves a tiny model of that type with a tokenizer, and returns the model."""
    model = tiny_model(name, VOCABULARY, **changes)
    model.save_pretrained(folder)
    # One token for each byte, which stays so where transformers imposes the family's own tokenizer class.
    bytewise = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = ["<pad>", "<s>", "</s>", "<unk>", *sorted(bytewise.alphabet())]
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(dict(map(reversed, enumerate(words))), []))
    pipeline.pre_tokenizer, pipeline.decoder = bytewise, tokenizers.decoders.ByteLevel()
    pipeline.add_special_tokens(words[:4])
    pipeline.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": word for role, word in zip(("pad", "bos", "eos", "unk"), words, strict=False)}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "TokenizersBackend", **roles})
    )
    return model


def write_recipe(folder, translates, lengths=_LENGTHS, **training):
    random, corpus = Random(0), {}
    for side in ("src", "tgt")[: 1 + translates]:
        sizes = random.sample(lengths, len(lengths))
        lines = ("".join(random.choices(string.ascii_letters, k=size)) + "\n" for size in sizes)
        corpus[f"path_{side}"] = f"{side}.txt"
        (folder / f"{side}.txt").write_text("".join(lines))
    keys = {
        "train_from": "base",
        "model_path": str(folder / "run"),
        "backend": "transformers",
        "device": "cpu",
    }
    keys |= {"optim": "sgd", "learning_rate": RATE, "decay_method": "none", "max_grad_norm": 0}
    keys |= {"train_steps": 1, "normalization": "tokens", "num_workers": 0, "bucket_size": len(lengths)}
    recipe = {
        "seed": SEED,
        "cache_dir": str(folder / "cache"),
        "data": {"main": corpus},
        "training": keys | training,
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def logits_of(model, ids, source=None):
    """transformers' own, for one example."""
    first = torch.tensor([list(source or ids)])
    keys = {"decoder_input_ids": torch.tensor([list(ids)])} if source else {}
    return model(input_ids=first, attention_mask=torch.ones_like(first), use_cache=False, **keys).logits[0]


def trial(name, folder, *, lora=False):
    try:
        built = write_base(folder / "base", name)
        plain = type(built).from_pretrained(folder / "base", dtype=torch.float32, attn_implementation="eager")
    except Exception as error:
        return Outcome("unbuilt", f"{type(error).__name__}: {' '.join(str(error).split())[-160:]}")
    # Loading resets a few stored values, such as a padding row, which a real folder holds at those values.
    plain.save_pretrained(folder / "again")
    (folder / "again/model.safetensors").replace(folder / "base/model.safetensors")
    # Loading forgets that the class freezes a table of sinusoids.
    for key in (key for key, each in built.named_parameters() if not each.requires_grad):
        plain.get_parameter(key).requires_grad_(False)
    try:
        errors = (_lora_errors if lora else _errors)(plain, folder)
    except trainkit.UserError as error:
        return Outcome("refused", " ".join(str(error).split()).rpartition(" model: ")[2])
    probed = open_model(folder / "run").description.architecture.probed
    paths = f"{'own' if probed.has_own_head else 'fused'} head, {probed.batching}, {probed.decoding}"
    figures = ", ".join(f"{key} {value:.0e}" for key, value in errors.items())
    is_close = all(each <= TOLERANCE for each in errors.values())
    return Outcome("matches" if is_close else "wrong", f"{paths}; {figures}")


def _errors(plain, folder):
    # A router that samples gives the same draws only for one example, under trainkit's seed.
    lengths = _LENGTHS[:1] if _is_random(plain) else _LENGTHS
    with trainkit.Trainer(write_recipe(folder, plain.config.is_encoder_decoder, lengths)) as trainer:
        (batch,) = next(trainer.batches())
        loss = trainer.step(batch).loss
    torch.manual_seed(derive_seed(SEED, 1, 0, 0))
    expected = _plain_step(plain, batch)
    plain.save_pretrained(folder / "theirs")
    trainkit.export(folder / "run", folder / "ours")
    base, ours, theirs = (
        load_file(folder / each / "model.safetensors") for each in ("base", "ours", "theirs")
    )
    if ours.keys() != theirs.keys():
        raise AssertionError(f"the exports differ in {sorted(ours.keys() ^ theirs.keys())[:4]}")
    # Relative to the largest update, if that is large.
    largest = max(_distance(base[name], theirs[name]) for name in theirs)
    weights = max(_distance(ours[name], theirs[name]) for name in theirs) / max(1, largest)
    exported = type(plain).from_pretrained(folder / "ours", dtype=torch.float32, attn_implementation="eager")
    return {
        "loss": abs(loss - expected),
        "weights": weights,
        "beams": _decoding_error(folder / "run", exported),
    }


def _lora_errors(plain, folder):
    """After two steps, the adapter gives the same on its frozen base, merged, and in PEFT."""
    import peft

    keys = {"lora_layers": "all-linear", "lora_alpha": 4, "train_steps": 2, "valid_steps": 0}
    trainkit.train(write_recipe(folder, plain.config.is_encoder_decoder, **keys))
    trainkit.export(folder / "run", folder / "ours")
    trainkit.export(folder / "run", folder / "adapter", format="peft")
    merged = type(plain).from_pretrained(folder / "ours", dtype=torch.float32, attn_implementation="eager")
    in_peft = peft.PeftModel.from_pretrained(plain, folder / "adapter")
    models = {"merged": merged, "peft": in_peft.eval().base_model.model}
    return {key: _decoding_error(folder / "run", each) for key, each in models.items()}


@torch.no_grad()
def _is_random(model):
    example = range(10, 90), [5, 6] if model.config.is_encoder_decoder else None
    try:
        return not logits_of(model.train(), *example).equal(logits_of(model, *example))
    except Exception:  # trainkit must then refuse it.
        return False


def _plain_step(model, batch):
    def sequences(values, lengths):
        return [each.tolist() for each in np.split(values, np.cumsum(lengths)[:-1])]

    inputs, labels = (sequences(each, batch.target_lengths) for each in (batch.inputs, batch.labels))
    sources = [None] * len(inputs) if batch.source is None else sequences(batch.source, batch.source_lengths)
    logits = torch.cat([logits_of(model.train(), *each) for each in zip(inputs, sources, strict=True)])
    loss = functional.cross_entropy(logits, torch.tensor(np.concatenate(labels)), ignore_index=IGNORED)
    loss.backward()
    torch.optim.SGD(model.parameters(), RATE).step()
    return loss.item()


def _distance(first, second):
    return float((first.double() - second.double()).nan_to_num(0).abs().max()) if first.numel() else 0.0


@torch.no_grad()
def _decoding_error(run, reference):
    """Of the log-probabilities of a batch's beams, beside those of each output read in full."""
    model, translates = read_model(open_model(run), torch.device("cpu")), reference.config.is_encoder_decoder
    texts, params = [list(range(20, 31)), [40, 41], [50, 51]], SamplingParams((2,), 6, beam_size=2)
    requests = [Request([1], each, params) if translates else Request(each, None, params) for each in texts]
    errors = []
    for request, found in zip(requests, Generator(model).generate(requests), strict=True):
        logits = logits_of(reference, [*request.prompt, *found.tokens[:-1]], request.source)
        logprobs = logits[len(request.prompt) - 1 :].log_softmax(1)[range(len(found.tokens)), found.tokens]
        errors.append(_distance(logprobs, torch.tensor(found.logprobs)))
    return max(errors)


transformers.logging.disable_progress_bar()
