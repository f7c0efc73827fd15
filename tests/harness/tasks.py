"""Local task files of each kind, and a way to see every request and its answer."""

import yaml
from lm_eval.evaluator import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from tests.tokenizers import SENTENCES
from tests.tuning import write_rows

KINDS = {
    "choice": {
        "output_type": "multiple_choice",
        "description": "Finish it.\n",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "letter": {
        "output_type": "multiple_choice",
        "doc_to_choice": ["a", "t", "w"],
        "doc_to_target": "label",
        "target_delimiter": " ",
        "metric_list": [{"metric": "acc"}],
    },
    "cloze": {"output_type": "loglikelihood", "metric_list": [{"metric": "perplexity"}, {"metric": "acc"}]},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["e ", "th", "\n\n"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    """A task of each kind. The last example is longer than a tiny model's context."""
    folder.mkdir()
    rows = []
    for number, sentence in enumerate([*SENTENCES[:6], " ".join(SENTENCES)]):
        question, answer = sentence.rsplit(" ", 1)
        choices = [answer, "the lazy fox", "the lazy dog today"]
        rows.append(
            {
                "question": question,
                "answer": answer,
                "choices": choices,
                "label": number % 3,
                "text": sentence,
            }
        )
    write_rows(folder / "rows.jsonl", rows)
    for kind in KINDS:
        write_task(folder, kind, kind)
    return folder


def write_task(folder, name, kind, **keys):
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": dict.fromkeys(("train", "test"), str(folder / "rows.jsonl")),
            "cache_dir": str(folder / "cache"),
        },
        "fewshot_split": "train",
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | KINDS[kind] | keys))


def record(monkeypatch, model_class):
    """Returns a list that gets each request's arguments, with its answer."""
    seen = []

    def recording(method):
        def answer(self, requests):
            answers = method(self, requests)
            seen.extend(zip((each.args for each in requests), answers, strict=True))
            return answers

        return answer

    for name in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
        monkeypatch.setattr(model_class, name, recording(getattr(model_class, name)))
    return seen


def in_harness(model, tasks, folder, peft=None, **options):
    """The `hf` back end's results. One request at a time, since its padding changes some answers."""
    found = simple_evaluate(
        HFLM(str(model), peft=peft and str(peft), dtype="float32", device="cpu", batch_size=1),
        tasks=tasks,
        task_manager=TaskManager(include_path=folder, include_defaults=False),
        bootstrap_iters=0,
        log_samples=False,
        **options,
    )
    return found["results"]
