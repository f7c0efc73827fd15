"""Runs trainkit's recipes in TRL, for TRL's environment: trl_side.py RECIPE...

Each recipe's figures go beside it, and so do its weights unless it trains an adapter.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

import transformers
import trl
import yaml
from datasets import Dataset
from peft import LoraConfig
from trl.experimental import cpo, gkd, orpo

TRAINERS = {
    "dpo": (trl.DPOConfig, trl.DPOTrainer),
    "cpo": (cpo.CPOConfig, cpo.CPOTrainer),
    "orpo": (orpo.ORPOConfig, orpo.ORPOTrainer),
    "kto": (trl.KTOConfig, trl.KTOTrainer),
    "reward": (trl.RewardConfig, trl.RewardTrainer),
    "grpo": (trl.GRPOConfig, trl.GRPOTrainer),
    "distill": (gkd.GKDConfig, gkd.GKDTrainer),
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def checksum(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(each) % 7 for each in completion_ids]


def replay(path: Path) -> Any:
    """Stands for sampling with the samples that trainkit drew, as the two have other random numbers."""
    steps = iter(path.read_text().splitlines())

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        drawn, tokenizer = json.loads(next(steps)), trainer.processing_class
        return {
            "prompt_ids": tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"],
            "completion_ids": [drawn[each[0]["content"]].pop() for each in prompts],
            "logprobs": None,
        }

    return rollout


def train(path: Path) -> None:
    recipe = yaml.safe_load(path.read_bytes())
    training, options = recipe["training"], dict(recipe["objective"])
    name, base, keys = options.pop("type"), training["train_from"], dict[str, Any]()
    rows = [json.loads(line) for line in Path(recipe["data"]["main"]["path"]).read_bytes().splitlines()]
    if name == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        model.score.weight.detach().zero_()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    if options.pop("rewards", None):
        samples = path.with_suffix(".samples")
        keys |= {"reward_funcs": checksum, "rollout_func": replay(samples) if samples.exists() else None}
    if teacher := options.pop("teacher_model_name_or_path", None):
        keys["teacher_model"] = transformers.AutoModelForCausalLM.from_pretrained(teacher)
    if training.get("lora_layers"):
        keys["peft_config"] = LoraConfig(
            r=training["lora_rank"], lora_alpha=training["lora_alpha"], target_modules="all-linear"
        )
    config_class, trainer_class = TRAINERS[name]
    config = config_class(
        output_dir=str(path.with_suffix(".trl")),
        per_device_train_batch_size=training["batch_size"] * options.get("num_generations", 1),
        max_steps=training["train_steps"],
        optim={"sgd": "sgd", "adamw": "adamw_torch_fused"}[training["optim"]],
        learning_rate=training["learning_rate"],
        lr_scheduler_type="constant",
        max_grad_norm=0,
        activation_checkpointing=bool(training.get("use_ckpting")),
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "logging_steps": 1},
        **options,
    )
    clock, tokenizer = Clock(), transformers.AutoTokenizer.from_pretrained(base)
    trainer = trainer_class(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        callbacks=[clock],
        **keys,
    )
    trainer.train()
    logged = [each for each in trainer.state.log_history if "loss" in each]
    path.with_suffix(".json").write_text(json.dumps({"rows": logged, "ends": clock.ends}))
    if "peft_config" not in keys:
        model.save_pretrained(path.with_suffix(".theirs"))


if __name__ == "__main__":
    for each in sys.argv[1:]:
        train(Path(each))
