"""The Llama workload as a plain loop, for an environment with transformers: llama_loop.py WORK OUTPUT."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def new_model(work: dict[str, Any]) -> LlamaForCausalLM:
    shape, training = work["model"], work["training"]
    config = LlamaConfig(
        vocab_size=work["vocabulary"],
        num_hidden_layers=shape["layers"],
        hidden_size=shape["hidden_size"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["heads_kv"],
        intermediate_size=shape["transformer_ff"],
        rms_norm_eps=shape["norm_eps"],
        tie_word_embeddings=shape["share_decoder_embeddings"],
        max_position_embeddings=training["context_length"],
        initializer_range=training["param_init"],
        attn_implementation="sdpa",
        use_cache=False,
    )
    model = LlamaForCausalLM(config).train()
    if model.num_parameters() != work["parameters"]:
        sys.exit(
            f"this model has {model.num_parameters():,} parameters, and trainkit's {work['parameters']:,}"
        )
    return model


def main(work_file: str, output: str) -> None:
    work = json.loads(Path(work_file).read_bytes())
    training = work["training"]
    torch.manual_seed(1)
    model = new_model(work)
    optimizer = torch.optim.AdamW(
        model.parameters(), lr=training["learning_rate"], weight_decay=training["weight_decay"], fused=True
    )
    steps = []
    for batch in torch.tensor(work["windows"]).split(training["batch_size"]):
        inputs, labels = (each.contiguous() for each in batch.unbind(1))
        started = time.perf_counter()
        # With `labels` alone, the model would shift them itself and leave each window's last unscored.
        loss = model(input_ids=inputs, labels=labels, shift_labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps.append((labels.numel(), labels.numel() / (time.perf_counter() - started)))
    Path(output).write_text(json.dumps({"steps": steps, "loss": loss.item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
