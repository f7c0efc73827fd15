import logging

import pytest

import trainkit
from tests.support import write_lines
from trainkit.config.loading.resolved import resolved_values, to_yaml
from trainkit.errors import UserError

DATA = ["data:", "  main: {path_src: train.src, path_tgt: train.tgt}"]


def load(project, *lines, overrides=()):
    return trainkit.load_recipe(write_lines(project.folder / "mine.yaml", [*lines, *DATA]).name, overrides)


def errors(project, *lines, overrides=()):
    with pytest.raises(UserError) as caught:
        load(project, *lines, overrides=overrides)
    return str(caught.value)


def test_all_errors_come_at_once_with_file_line_and_mend(project):
    message = errors(
        project,
        "seed: many",
        "batch_size: 8",
        "model:",
        "  heads: 5",
        "training:",
        "  learning_rat: 0.1",
        "  optim: adma",
        "  dropout: [0.1, 0.2]",
        "  lora_layers: [linear_query]",
        "  train_steps: 5",
        "  train_steps: 6",
        overrides=["data.main.path_src=trian.src", "report_every=0"],
    )
    assert message.splitlines() == [
        "10 problems:",
        f"  command line: data.main.path_src: no such file: {project.folder}/trian.src; "
        "did you mean `train.src`?",
        "  command line: report_every: must be greater than 0, not `0`",
        "  mine.yaml:1: seed: must be a whole number, not `many`",
        "  mine.yaml:2: batch_size: is in the wrong section; did you mean `training.batch_size`?",
        "  mine.yaml:4: model.heads: 5 heads do not divide hidden_size 512; "
        "change one of them, or set head_dim",
        "  mine.yaml:6: training.learning_rat: unknown key; did you mean `learning_rate`?",
        "  mine.yaml:7: training.optim: `adma` is not a choice; did you mean `adam`?",
        "  mine.yaml:8: training.dropout: has 2 value(s) but dropout_steps has 1; give one for each",
        "  mine.yaml:9: training.lora_layers: freezes the base model, so it needs train_from",
        "  mine.yaml:11: training.train_steps: is already set on line 10; keep one of the two",
    ]


def test_one_mistake_gives_one_error(project):
    assert "\n" not in errors(project, "model: {hidden_size: wide, heads: 3}")
    assert "\n" not in errors(project, "model: {hiden_size: 96, heads: 3}")
    assert "\n" not in errors(project, "training: {dropout: [0.1, 7], dropout_steps: 0}")
    assert "\n" not in errors(project, overrides=["data.main.path_tgt=", "data.main.path_tg=train.tgt"])


def test_scalars_take_the_type_of_their_key(project):
    recipe = load(
        project,
        "unk_token: no",
        "pad_token: 007",
        "share_vocab: yes",
        "training: {learning_rate: 1e-4, train_steps: 1e5, accum_count: 4, compute_dtype: torch.bfloat16}",
    )
    training = recipe.training
    assert (recipe.unk_token, recipe.pad_token, recipe.share_vocab) == ("no", "007", True)
    assert (training.learning_rate, training.train_steps, training.accum_count) == (1e-4, 100000, [4])
    assert training.compute_dtype == "bf16"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("training: {train_steps: true}", "must be a whole number"),
        ("training: {learning_rate: .nan}", "must be a"),
        ("training: {lr: 0.1}", "did you mean `learning_rate`"),
        ("training: 5", "must be a section"),
        ("chat_date: 2025-13-01", "must be a date, such as 2025-01-31, not `2025-13-01`"),
        ("training: {gpu_ranks: [0, 1]}", "lists 2 ranks, but world_size is 1"),
        ("training: {gpu_ranks: [1]}", "must hold rank 0"),
        ("training: {world_size: 4, gpu_ranks: [1, 4]}", "distinct ranks from 0 to 3"),
        ("training: {world_size: 4, zero_stage: 1, shard_size: 3}", "must divide world_size"),
        ("training: {world_size: 2, zero_stage: 1, gradient_compression: powersgd}", "needs zero_stage: 0"),
        ("training: {world_size: 4, elastic: {max_nodes: 2}}", "needs an endpoint"),
        ("training: {world_size: 3, elastic: {max_nodes: 2, endpoint: a}}", "must be a multiple of"),
        ("training: {elastic: {min_nodes: 2}}", "is more than max_nodes"),
        ("training: {elastic: {endpoint: 'http://a'}}", "must be HOST:PORT"),
        ("training: {accum_count: 2, micro_batches_per_step: 2}", "combined with micro_batches_per_step"),
        ("training: {accum_count: [1, 2], accum_steps: [5, 9]}", "must start at 0 and rise"),
        ("training: {use_ckpting: [attention]}", "is not a choice"),
        ("training: {update_vocab: true}", "needs train_from"),
        ("training: {compute_dtype: int8}", "cannot be trained in int8"),
        ("training: {data_type: image}", "not offered"),
        ("training: {early_stopping: 2}", "needs a corpus named `valid`"),
        ("training: {keep_checkpoint: 0}", "at least 1, or -1"),
        ("model: {share_embeddings: true}", "needs share_vocab"),
        ("model: {decoder: {heads_kv: 3}}", "model.decoder.heads_kv: 3 does not divide"),
        ("model: {embeddings: {word_vec_size: 100}}", "must equal hidden_size"),
        ("model: {position_encoding_type: Learned}", "needs n_positions"),
        ("inference: {beam_size: 2, n_best: 3}", "raise beam_size"),
        ("model: {architecture: rnn}", "`rnn` is an eole option that trainkit does not offer"),
        ("model: {num_shared_experts: 4}", "is an eole option that trainkit does not offer"),
        ("valid_metrics: [METRICX]", "does not offer"),
        ("seed: ${NO_SUCH_SEED}", "the variable NO_SUCH_SEED is not set"),
        ("extends: adamw-cosin", "did you mean `adamw-cosine`"),
        ("extends: mine.yaml", "leads back to this file"),
        ("training:\n\tseed: 1", "mine.yaml:2: this is not valid YAML .* indent with spaces"),
        ("a: &a [*a]", "check its aliases"),
    ],
)
def test_a_wrong_recipe_is_refused_by_name(project, line, message):
    with pytest.raises(UserError, match=message):
        load(project, line)


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("training: {warmup_steps: 10}", "training.warmup_steps"),
        ("training: {adam_beta2: 0.9}", "training.adam_beta2"),
        ("training: {param_init: 0, param_init_method: xavier_uniform}", "training.param_init"),
        ("training: {lora_rank: 8}", "training.lora_rank"),
        ("training: {allow_tf32: true, compute_dtype: bf16}", "training.allow_tf32"),
        ("training: {zero_stage: 3}", "training.zero_stage"),
        ("training: {world_size: 4, shard_size: 2}", "training.shard_size"),
        ("training: {decay_method: noam, train_steps: 10}", "outlasts the run"),
        ("transforms_configs: {filtertoolong: {src_seq_length: 5}}", "transforms_configs.filtertoolong"),
        ("transforms_configs: {bpe: {src_subword_model: codes}}", "transforms_configs.bpe"),
        ("model: {rope_config: {rotary_theta: 5}}", "model.rope_config"),
    ],
)
def test_an_idle_key_gets_one_notice(project, caplog, line, key):
    load(project, line)
    (notice,) = caplog.records
    assert notice.levelno == logging.WARNING
    assert notice.getMessage().startswith("mine.yaml:1: ")
    assert key in notice.getMessage()


def test_extends_variables_and_overrides_stack_in_order(project, monkeypatch):
    monkeypatch.setenv("LAYERS", "5")
    write_lines(
        project.folder / "bases" / "deep.yaml", ["seed: 1", "model: {heads: 2, layers: 9}", "log_file: x"]
    )
    write_lines(project.folder / "bases" / "base.yaml", ["extends: deep.yaml", "seed: 2", "report_every: 3"])
    recipe = load(
        project,
        "extends: [adamw-cosine, bases/base.yaml]",
        "model:",
        "  layers: ${LAYERS}",
        "  hidden_size: ${WIDTH:-64}",
        "eos_token: $${END}",
        overrides=["report_every=4", "log_file=null", "training.dropout=[0.2]"],
    )
    assert (recipe.seed, recipe.report_every, recipe.log_file, recipe.eos_token) == (2, 4, None, "${END}")
    assert (recipe.model.layers, recipe.model.heads, recipe.model.hidden_size) == (5, 2, 64)
    assert (recipe.training.optim, recipe.training.dropout) == ("adamw", [0.2])


def test_an_error_in_a_base_names_the_base(project):
    write_lines(project.folder / "base.yaml", ["# shared", "training:", "  optin: adam"])
    assert errors(project, "extends: base.yaml", "training: {epochs: 1}").startswith(
        "base.yaml:3: training.optin"
    )


def test_anchors_and_merge_keys(project):
    recipe = load(
        project, "model:", "  encoder: &both {layers: 4, heads: 2}", "  decoder: {<<: *both, layers: 1}"
    )
    shape = recipe.model.resolved()
    assert (shape.encoder.layers, shape.decoder.layers, shape.decoder.heads) == (4, 1, 2)


def test_paths_start_at_the_working_directory_and_then_at_the_recipe(project, monkeypatch):
    elsewhere = write_lines(project.folder / "else [where]" / "train.tgt", ["x"]).parent
    monkeypatch.chdir(elsewhere)
    corpus = project.recipe().data["main"]
    assert (corpus.path_src, corpus.path_tgt) == ([f"{project.folder}/train.src"], [f"{elsewhere}/train.tgt"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(project, encoding):
    expected = project.recipe()
    project.recipe_file.write_bytes(project.recipe_file.read_text().replace("\n", "\r\n").encode(encoding))
    assert project.recipe() == expected


def test_the_resolved_recipe_loads_as_the_same_run_and_leaves_hardware_unset(project, caplog):
    recipe = load(
        project,
        "eos_token: $${END}",
        "pad_token: 'null'",
        "model: {layers: 3, encoder: {layers: 1}}",
        "training: {epochs: 2, accum_count: 3, learning_rate: 1e-7}",
    )
    values = resolved_values(recipe)
    (project.folder / "resolved.yaml").write_text(to_yaml(values))
    again = trainkit.load_recipe("resolved.yaml")
    assert resolved_values(again) == values
    assert again.model.resolved() == recipe.model.resolved()
    assert (again.training.step_limit, again.training.micro_batches_per_step) == (None, [3])
    assert not {"world_size", "device", "gpu_ranks"} & set(values["training"])
    assert caplog.records == []
