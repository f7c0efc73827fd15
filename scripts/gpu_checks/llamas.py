"""Llamas with random weights, written as Hugging Face folders."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from gpu_checks.cases import Bench
from gpu_checks.corpora import END_ID, SPECIAL_TOKENS, START_ID, write_tokenizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Shapes = dict[str, tuple[int, ...]]

_TABLES = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Llama:
    layers: int
    hidden: int
    heads: int
    key_heads: int
    feed_forward: int
    vocabulary: int
    is_tied: bool = False
    experts: int = 0
    """With any, it is a Mixtral."""

    def folder(self, bench: Bench, dtype: str = "bf16", seed: int = 0) -> Path:
        """It is written once for all cases. Values are drawn with CUDA, as a CPU would take minutes."""
        name = "-".join(map(str, ["llama", *vars(self).values(), dtype, seed]))
        device = "cuda" if bench.on_cuda else "cpu"
        return bench.once(name, lambda folder: self._write(folder, DTYPES[dtype], device, seed))

    def shards(self) -> Iterator[Shapes]:
        hidden, wide, keys = self.hidden, self.feed_forward, self.hidden // self.heads * self.key_heads
        tables = dict.fromkeys(_TABLES[: 2 - self.is_tied], (self.vocabulary, hidden))
        yield tables | {"model.norm.weight": (hidden,)}
        block = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (wide, hidden),
            "mlp.up_proj": (wide, hidden),
            "mlp.down_proj": (hidden, wide),
        }
        if self.experts:
            mlp = {
                "w1": block.pop("mlp.gate_proj"),
                "w3": block.pop("mlp.up_proj"),
                "w2": block.pop("mlp.down_proj"),
            }
            block["block_sparse_moe.gate"] = (self.experts, hidden)
            for number in range(self.experts):
                block |= {f"block_sparse_moe.experts.{number}.{name}": each for name, each in mlp.items()}
        for layer in range(self.layers):
            yield {f"model.layers.{layer}.{name}.weight": shape for name, shape in block.items()}

    def _write(self, folder: Path, dtype: torch.dtype, device: str, seed: int) -> None:
        generator, files = torch.Generator(device).manual_seed(seed), {}
        for number, shapes in enumerate(self.shards(), start=1):
            file = f"model-{number:05}-of-{self.layers + 1:05}.safetensors"
            tensors = {name: _drawn(name, shape, generator).to(dtype).cpu() for name, shape in shapes.items()}
            save_file(tensors, folder / file, metadata={"format": "pt"})
            files |= dict.fromkeys(shapes, file)
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": str(dtype).removeprefix("torch."),
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.feed_forward,
            "vocab_size": self.vocabulary,
            "tie_word_embeddings": self.is_tied,
            "max_position_embeddings": 8192,
            "rope_theta": 500_000.0,
            "rms_norm_eps": 1e-5,
            "bos_token_id": START_ID,
            "eos_token_id": END_ID,
        }
        if self.experts:
            config |= {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral"}
            config["num_local_experts"] = self.experts
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "model.safetensors.index.json").write_text(
            json.dumps({"metadata": {}, "weight_map": files})
        )
        write_tokenizer(folder, self.vocabulary)


LLAMA_1B = Llama(16, 2048, 32, 8, 8192, 128_256, is_tied=True)
LLAMA_8B = Llama(32, 4096, 32, 8, 14_336, 128_256)
SMALL_LLAMA = Llama(2, 512, 4, 2, 768, 512)
TINY_LLAMA = Llama(2, 64, 4, 2, 64, 96)
TINY_TIED_LLAMA = Llama(2, 64, 4, 2, 64, 96, is_tied=True)


def in_transformers(bench: Bench, llama: Llama, dtype: torch.dtype) -> torch.nn.Module:
    import transformers

    model, report = transformers.LlamaForCausalLM.from_pretrained(
        llama.folder(bench), dtype=dtype, attn_implementation="sdpa", output_loading_info=True
    )
    if any(report.values()):
        raise ValueError(f"transformers did not take the weights as they are: {report}")
    return model.to(bench.device)


def _drawn(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Scores and logits have a deviation near 1, so that attention is uneven and a wrong mask shows."""
    values = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return 1 + 0.1 * values
    if name in _TABLES:
        values[: len(SPECIAL_TOKENS)] *= 0.2  # No search then writes one, which text would not show.
    return values.mul_(shape[1] ** -0.5)
