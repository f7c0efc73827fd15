import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.hf_models import config_of, load_native, write_model
from trainkit.errors import UserError
from trainkit.formats import tensor_files
from trainkit.formats.hf.weights import AsHFWeights, HFWeights, write_shards

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def opened(folder):
    return HFWeights(folder, config_of(folder))


def assert_same_model(folder, expected):
    torch.testing.assert_close(load_native(folder).state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_gpt2_is_read_without_its_prefix_and_with_old_buffers(tmp_path):
    write_model(tmp_path, "gpt2")
    expected, tensors = load_native(tmp_path), load_file(tmp_path / SINGLE)
    bare = {name.removeprefix("transformer."): each.clone() for name, each in tensors.items()}
    buffers = {
        "h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool),
        "h.1.attn.masked_bias": torch.ones(()),
    }
    bare["lm_head.weight"] = bare.pop("wte.weight")
    save_file(bare | buffers, tmp_path / SINGLE)
    assert_same_model(tmp_path, expected)


@pytest.mark.parametrize("form", ["archive", "legacy", "shards"])
def test_pickled_weights_are_read(tmp_path, form, monkeypatch):
    monkeypatch.setattr(tensor_files, "_MOST_MAPPED_BYTES", 200_000)
    tensors = write_model(tmp_path, "m2m_100").state_dict()
    tensors["model.encoder.embed_positions.weights"] = torch.zeros(258, 64)
    expected = load_native(tmp_path)
    (tmp_path / SINGLE).unlink()
    files = {
        name: f"{n % 2}.bin" if form == "shards" else "pytorch_model.bin" for n, name in enumerate(tensors)
    }
    for file in set(files.values()):
        own = {name: each for name, each in tensors.items() if files[name] == file}
        torch.save(own, tmp_path / file, _use_new_zipfile_serialization=form != "legacy")
    if form == "shards":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same_model(tmp_path, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [({"path": Path("x")}, "holds more than tensors"), ({"model": {}}, "must hold tensors by name")],
)
def test_a_pickle_of_other_things_is_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match=message):
        HFWeights(tmp_path, {"model_type": "gpt2"})


def test_a_tensor_keeps_its_type_and_owns_its_memory(tmp_path):
    write_model(tmp_path, "gpt2", dtype=torch.bfloat16)
    weights = opened(tmp_path)
    tensors = {name: weights.read(name) for name in weights.meta_tensors}
    for name, tensor in tensors.items():
        assert (tensor.shape, tensor.dtype) == (weights.meta_tensors[name].shape, torch.bfloat16)
        assert tensor.is_contiguous()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    if (maps := Path("/proc/self/maps")).exists():
        assert str(tmp_path) not in maps.read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.norm.weight": None}, "model.norm.weight is missing"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias is surplus"),
        ({"model.norm.weight": torch.ones(1)}, r"model.norm.weight is \[1\], not \[64\]"),
        ({"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "not stored as float32"),
        ({"lm_head.weight": torch.ones(96, 64)}, "lm_head.weight differs.*tie_word_embeddings to false"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, change, message):
    write_model(tmp_path, "llama", tie_word_embeddings=True)
    tensors = load_file(tmp_path / SINGLE) | change
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, tmp_path / SINGLE)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("file", [SINGLE, "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-500], "cannot read these weights"),
        (lambda data: b"", "cannot read these weights"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, file, damage, message):
    (save_file if file == SINGLE else torch.save)({"a": torch.ones(999)}, tmp_path / file)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(UserError, match=f"{file}: .*{message}"):
        HFWeights(tmp_path, {"model_type": "gpt2"})


def test_shards_must_be_whole_and_within_the_folder(tmp_path):
    write_model(tmp_path, "llama", shard_size="100KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(UserError, match=f"is also in {first.name}"):
        opened(tmp_path)
    second.unlink()
    with pytest.raises(UserError, match=f"shards are missing: {second.name}"):
        opened(tmp_path)
    for index, message in [
        ({"a": "../a"}, "outside"),
        ({"a": str(first)}, "outside"),
        ([], "needs a weight_map"),
    ]:
        (tmp_path / INDEX).write_text(json.dumps({"weight_map": index}))
        with pytest.raises(UserError, match=message):
            opened(tmp_path)
    (tmp_path / INDEX).unlink()
    with pytest.raises(UserError, match="holds no weights"):
        opened(tmp_path)


def test_a_single_file_goes_before_shards_with_a_warning(tmp_path, caplog):
    write_model(tmp_path / "single", "llama", seed=1)
    write_model(tmp_path / "both", "llama", seed=2, shard_size="100KB")
    shutil.copy(tmp_path / "single" / SINGLE, tmp_path / "both")
    assert_same_model(tmp_path / "both", load_native(tmp_path / "single"))
    assert "not the shards beside it" in caplog.text


def test_written_weights_take_the_asked_type(tmp_path):
    write_model(tmp_path, "gpt2")
    weights = AsHFWeights(config_of(tmp_path), opened(tmp_path), torch.bfloat16)
    (tmp_path / "new").mkdir()
    write_shards(tmp_path / "new", weights.meta_tensors, map(weights.read, weights.meta_tensors))
    with safe_open(tmp_path / "new" / SINGLE, "pt") as file:
        assert file.metadata() == {"format": "pt"}
    expected = {name: each.bfloat16() for name, each in load_file(tmp_path / SINGLE).items()}
    torch.testing.assert_close(load_file(tmp_path / "new" / SINGLE), expected, atol=0, rtol=0)
