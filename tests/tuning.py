"""A tiny published model with data for it, and the logits that trainkit and its oracles give."""

import json

import numpy as np
import peft
import torch
import yaml

import trainkit
from tests.hf_models import load_oracle, write_model
from tests.support import Project, sentence_pairs, write_lines
from tests.tokenizers import write_tokenizer
from trainkit.formats.model_folder import read_model
from trainkit.formats.opening import open_model
from trainkit.records import Batch

QLORA = "training={quant_layers: all-linear, quant_type: bnb_NF4, double_quantize: true}"
IN_FULL = "training={lora_layers: [], learning_rate: 0.001}"
_TOKENIZERS = {
    "llama": "pieces",
    "mistral": "pieces",
    "m2m_100": "nllb",
    "marian": "marian",
    "bart": "bart",
    "mbart": "bart",
}


def write_rows(path, rows):
    return write_lines(path, map(json.dumps, rows))


def write_published(folder, family="llama", spare_rows=0, tokenizer=None, **config):
    """Returns the number of its tokens."""
    kind = tokenizer or _TOKENIZERS.get(family, "bytes")
    count = write_tokenizer(folder, kind)
    ends = {"eos_token_id": count - 1, "bos_token_id": None} if kind == "bytes" else {}
    if kind == "marian":
        ends = {"eos_token_id": 0, "forced_eos_token_id": 0} | dict.fromkeys(
            ("pad_token_id", "decoder_start_token_id"), count - 1
        )
    write_model(folder, family, count + spare_rows, **ends | config)
    return count


class Tuning(Project):
    """Its recipe trains LoRA on the model in `base`."""

    def __init__(self, folder, family="llama", **config):
        self.folder, self.recipe_file, self.run = folder, folder / "recipe.yaml", folder / "run"
        self.base = folder / "base"
        self.tokens = write_published(self.base, family, **config)
        languages = {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"} if family == "m2m_100" else {}
        for stem, count in (("train", 48), ("valid", 6)):
            pairs = sentence_pairs(count, seed=count)
            write_rows(folder / f"{stem}.jsonl", ({"prompt": ask, "response": say} for ask, say in pairs))
        recipe = {
            "extends": "lora",
            "seed": 7,
            "report_every": 2,
            "data": {
                "main": {"path": "train.jsonl", **languages},
                "valid": {"path": "valid.jsonl", **languages},
            },
            "training": {
                "train_from": "base",
                "model_path": str(self.run),
                "train_steps": 4,
                "batch_size": 4,
                "lora_rank": 4,
                "lora_alpha": 12,
                "learning_rate": 0.01,
                "decay_method": "none",
                "warmup_ratio": None,
                "device": "cpu",
            },
            "inference": {"max_length": 6, "beam_size": 1},
        }
        self.recipe_file.write_text(yaml.safe_dump(recipe, sort_keys=False))

    def export(self, name, run="run", **options):
        return trainkit.export(self.folder / run, self.folder / name, **options)

    def in_peft(self, adapter, rows=None):
        base = load_oracle(self.base)
        if rows and rows != base.config.get_text_config().vocab_size:
            base.resize_token_embeddings(rows, mean_resizing=False)
        return peft.PeftModel.from_pretrained(base, adapter).eval()

    def peft_adapter(self, name="theirs", rows=None, **config):
        """Made by PEFT, with every trained value drawn at random."""
        base = load_oracle(self.base)
        if rows:
            base.resize_token_embeddings(rows, mean_resizing=False)
        keys = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | config
        model = peft.get_peft_model(base, peft.LoraConfig(**keys)).eval()
        generator = torch.Generator().manual_seed(1)
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.detach().copy_(0.1 * torch.randn(parameter.shape, generator=generator))
        model.save_pretrained(self.folder / name)
        return model


def some_ids(rows):
    """They include the last rows, which are those of added tokens."""
    return np.array([*np.random.default_rng(0).integers(4, rows, 20), rows - 1, rows - 2, 5])


@torch.no_grad()
def our_logits(name, base=None):
    stored = open_model(name, base)
    model, ids = read_model(stored, torch.device("cpu")), some_ids(stored.description.codec.sizes[0])
    lengths = np.array([len(ids)])
    source = (ids, lengths) if model.architecture.encoder else (None, None)
    return model.lm_head.logits(model(Batch(*source, ids, ids, lengths, 1)))


@torch.no_grad()
def their_logits(model):
    ids = torch.from_numpy(some_ids(model.config.get_text_config().vocab_size))[None]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder).logits[0]


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
