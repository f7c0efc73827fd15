"""The parts, and the packages that they need."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec

PART_SECONDS = 465
"""A part is stopped after this long, so that it fits a command of eight minutes."""

TRAINKIT_NEEDS = (
    *("torch", "numpy", "safetensors", "tokenizers", "pydantic", "yaml", "jinja2"),
    *("rich", "typer", "filelock", "psutil"),
    *(("backports.zstd",) if sys.version_info < (3, 14) else ()),
)


@dataclass(frozen=True)
class Part:
    """Each of `sources` is the `module:function` that lists some of its cases."""

    summary: str
    sources: tuple[str, ...]
    needs: tuple[str, ...] = ()
    suits_webgpu: bool = False


PARTS = {
    "parity": Part(
        "training, adapters, optimizers, decoding, merge and quantize, beside the CPU",
        (".parity.training:cases", ".parity.decoding:cases", ".parity.weights:cases"),
        suits_webgpu=True,
    ),
    "resume": Part(
        "a run that is killed and resumed is the same, bit for bit", (".resuming:cases",), suits_webgpu=True
    ),
    "memory": Part(
        "memory_limit, and a step that runs out of memory, beside an unlimited run",
        (".memory:cases",),
        suits_webgpu=True,
    ),
    "ranks": Part("each layout on two GPUs, beside one process on the CPU", (".ranks:cases",)),
    "pretrain": Part("Llama 3.2 1B's shape, beside compiled transformers", (".speed.pretraining:cases",)),
    "lora": Part("LoRA on Llama 3.1 8B's shape, beside PEFT", (".speed.adapters:lora_cases",)),
    "qlora": Part("QLoRA on the same shape", (".speed.adapters:qlora_cases",), ("bitsandbytes",)),
    "translate": Part(
        "training transformer-base, beside torch.nn.Transformer", (".speed.translation:cases",)
    ),
    "decode": Part("greedy decoding of the 1B shape, beside generate", (".speed.decoding:cases",)),
    "small": Part(
        "a small Llama in fp32, beside the CPU and CUDA", (".speed.small_llama:cases",), suits_webgpu=True
    ),
    "tests": Part("the test suite's GPU tests", (".gpu_tests:cases",), ("pytest", "hypothesis")),
}


def lacking(modules: Iterable[str]) -> str | None:
    """The reason to skip what needs these modules, if there is one. None of them is imported."""
    missing = [name for name in modules if not _is_found(name)]
    return f"needs {', '.join(missing)}" if missing else None


def _is_found(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:
        return False
