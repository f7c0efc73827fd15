"""What `quantize` writes: transformers loads it, and trainkit runs and trains it packed."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import trainkit
from tests.hf_models import FAMILIES, load_oracle, mostly_slow
from tests.marks import quick_or_slow
from tests.merging.support import assert_refused, edit_json, edit_tensors, json_of, tensors_of
from tests.support import write_lines
from tests.tokenizers import CHATML
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit.api.models import load_model
from trainkit.cli.main import run
from trainkit.families.registry import linear_weight_maps
from trainkit.formats.opening import open_model
from trainkit.kernels.quantized import QuantizedWeight

METHODS = ["nf4", "fp4", "int8", "rtn", "gptq", "awq", "awq_gemm", "awq_gemv"]
PAIRS = {"calibration_tgt": "other", "src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}
UP = "model.layers.0.mlp.up_proj"


def quantize(model="model", output="out", method="rtn", **options):
    if method.startswith(("gptq", "awq", "tuned")) or "target_bits" in options:
        codec = open_model(model).description.codec
        pairs = PAIRS if codec.languages else {"calibration_tgt": "other"} if codec.translates else {}
        options = {"calibration": "text", "window": 64, "windows": 8, **pairs} | options
    return trainkit.quantize(model, output, method=method, **options)


def in_transformers(folder):
    translates = json_of(f"{folder}/config.json").get("is_encoder_decoder")
    kind = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    kind = (
        transformers.AutoModelForImageTextToText
        if "text_config" in json_of(f"{folder}/config.json")
        else kind
    )
    model, report = kind.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    # In evaluation mode, some CPUs' kernels repack 4-bit weights and compute in bf16.
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def packed_layers(name, **options):
    modules = load_model(open_model(name), "cpu", **options).modules()
    return [each.weight for each in modules if isinstance(getattr(each, "weight", None), QuantizedWeight)]


LOADED = [
    *(("llama", {"method": each}) for each in METHODS[:6]),
    ("llama", {"method": "rtn", "bits": 8}),
    ("llama", {"method": "gptq", "symmetric": True, "group_size": 32}),
    ("llama", {"method": "rtn", "group_size": 0}),
    ("llama", {"method": "awq", "target_bits": 6.5}),
    ("llama", {"method": "gptq", "bits": 3, "group_size": 32}),
    ("llama", {"method": "rtn", "target_bits": 3.9}),
    ("phi3", {"method": "awq", "bits": 3, "symmetric": True, "group_size": 16}),
    ("mixtral", {"method": "gptq", "bits": 3, "group_size": 16}),
    ("gpt2", {"method": "int8"}),
    ("gpt_neox", {"method": "int8"}),
    ("phi3", {"method": "rtn"}),
    ("mixtral", {"method": "gptq", "symmetric": True, "group_size": 16}),
    ("qwen3_moe", {"method": "rtn", "target_bits": 6.5}),
    ("gemma3", {"method": "rtn", "target_bits": 6.5}),
    ("llama", {"method": "tuned", "target_bits": 3.9}),
    ("qwen3", {"method": "gptq", "rotate": True}),
]
NF4, AWQ = {"method": "nf4", "double_quantize": True}, {"method": "awq", "group_size": 16}
WITH_EXPERTS = [name for name, each in FAMILIES.items() if "num_experts_per_tok" in each.defaults]
QUICK = [*LOADED[:11], LOADED[14], *((each, NF4) for each in ("gpt2", "m2m_100", "gpt_neox", "gemma3"))]
QUICK += [(each, AWQ) for each in ("m2m_100", "phi3", "olmoe")]
LOADED += [(family, NF4) for family in FAMILIES if family not in WITH_EXPERTS]
LOADED += [(family, AWQ) for family in FAMILIES if family not in ("gpt2", "granitemoe")]
TUNED = {"method": "tuned", "group_size": 16, "effort": 1}
LOADED += [(family, TUNED) for family in FAMILIES if family != "gpt2"]
LOADED += [("granitemoe", {"method": each}) for each in ("rtn", "awq")]


@pytest.mark.parametrize(
    ("family", "options"), quick_or_slow(LOADED, *QUICK), ids=lambda each: str(each).replace("'", "")
)
def test_transformers_loads_the_output_and_gives_the_same_logits(here, family, options):
    write_published(Path("model"), family, **({"tie_word_embeddings": True} if family == "qwen3" else {}))
    assert quantize(**options)["layout"] == "hf"
    ours, theirs = our_logits("out"), their_logits(in_transformers("out"))
    if options["method"] == "int8":  # There, the activations are quantized too.
        assert distance(ours, theirs) < 0.08
    else:
        assert_same_logits(ours, theirs)
    in_8_bits = options["method"] == "int8" or options.get("bits") == 8
    assert 1e-4 < distance(ours, our_logits("model")) < (0.05 if in_8_bits else 0.7)
    linear_layers = linear_weight_maps(json_of("model/config.json"))
    assert len(packed_layers("out")) == sum(len(each.native) for each in linear_layers) - 1
    original, written = tensors_of("model"), tensors_of("out")
    for name in filter(re.compile(r"vision_tower|projector|\.gate\.").search, original):
        assert written[name].equal(original[name])
        if ".gate." in name:
            assert name.removesuffix(".weight") in json_of("out/config.json")["quantization_config"]["ignore"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "marian", "m2m_100"])
def test_transformers_generates_with_an_encoder_decoder_that_it_dequantizes(here, family):
    write_published(Path("model"), family)
    quantize(group_size=16)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained("out", quantization_config=config)
    assert loaded.generate(torch.tensor([[5, 6]]), max_new_tokens=2).shape[1] > 1
    assert_same_logits(our_logits("out"), their_logits(loaded))


@pytest.mark.parametrize(
    ("family", "method"),
    quick_or_slow(
        [("mixtral", "int8"), ("olmoe", "nf4"), ("qwen3_moe", "awq_gemm"), ("granitemoe", "nf4")],
        ("mixtral", "int8"),
    ),
)
def test_experts_that_transformers_cannot_unpack_make_a_trainkit_model(here, caplog, family, method):
    write_published(Path("model"), family)
    assert quantize(method=method)["layout"] == "trainkit" and "Only trainkit can load" in caplog.text
    assert distance(our_logits("out"), our_logits("model")) < (0.2 if method == "int8" else 0.7)
    with pytest.raises(ValueError, match="model_type"):
        transformers.AutoModelForCausalLM.from_pretrained("out")


@pytest.mark.parametrize("method", mostly_slow(["gptq", "awq"], "gptq"))
def test_an_expert_that_no_token_reaches_is_quantized_soundly_and_counted(here, caplog, method):
    write_published(Path("model"), "mixtral", num_hidden_layers=1, num_local_experts=3)
    router = "model.layers.0.block_sparse_moe.gate.weight"
    row = tensors_of("model")[router][0]
    # The last expert's score is always between the others'.
    edit_tensors("model", **{router: torch.stack([row, -row, 0 * row])})
    edit_json("model/config.json", num_experts_per_tok=1)
    quantize(method=method, bits=8)
    assert "1 of 3 experts got under 128 calibration tokens" in caplog.text
    name = "decoder.layers.0.mlp.experts.2.gate_up_proj.weight"
    assert distance(*(open_model(each).weights().read(name) for each in ("out", "model"))) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neox", "gemma3", "granitemoe"])
def test_a_model_that_transformers_quantized_is_read(here, family):
    write_published(Path("model"), family)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    kind = type(load_oracle(Path("model")))
    shutil.copytree("model", "out")
    kind.from_pretrained("model", quantization_config=config, device_map="cpu").save_pretrained("out")
    assert_same_logits(our_logits("out"), their_logits(in_transformers("out")))


@pytest.mark.parametrize("method", ["awq_gemm", "awq_gemv"])
def test_the_awq_layouts_hold_the_awq_model(here, method):
    write_published(Path("model"), dtype=torch.float16)
    quantize(output="plain", method="awq", group_size=32)
    quantize(method=method, group_size=32)
    assert our_logits("out").equal(our_logits("plain"))
    config = transformers.AwqConfig.from_dict(json_of("out/config.json")["quantization_config"])
    assert (config.bits, config.group_size, config.format) == (4, 32, method[4:])


def test_calibration_beats_rounding_and_the_report_is_what_evaluate_gives(here):
    write_published(Path("model"))
    size = {"window": 64, "windows": 8}
    reports = {
        each: quantize(output=each, method=each, eval="text", **size) for each in ("rtn", "gptq", "awq")
    }
    plain, scores = reports["rtn"], {name: each["eval"] for name, each in reports.items()}
    assert max(scores["gptq"]["divergence"], scores["awq"]["divergence"]) < 0.8 * scores["rtn"]["divergence"]
    for when, name in (("before", "model"), ("after", "rtn")):
        row = trainkit.evaluate(name, "text", **size)
        assert (row["perplexity"], row["tokens"]) == (pytest.approx(scores["rtn"][f"perplexity_{when}"]), 512)
    assert plain["bytes_after"] == Path("rtn/model.safetensors").stat().st_size
    assert (plain["bits_before"], plain["layer_bits"]) == (32, pytest.approx(4.51, abs=0.02))


def test_windows_are_the_first_of_the_file_and_divergence_is_torch_s(here):
    write_published(Path("model"), "qwen2")
    ids = transformers.AutoTokenizer.from_pretrained("model").encode(Path("text").read_text())[:64]
    inputs = torch.tensor([open_model("model").description.codec.end_id, *ids[:-1]]).view(2, 32)
    scores = quantize(eval="text", window=32, windows=2)["eval"]
    with torch.no_grad():
        before, after = (
            in_transformers(each)(inputs).logits.flatten(0, 1).log_softmax(1) for each in ("model", "out")
        )
    nll = torch.nn.functional.nll_loss(before, torch.tensor(ids))
    assert trainkit.evaluate("model", "text", window=32, windows=2)["nll"] == pytest.approx(
        float(nll), abs=1e-5
    )
    divergence = torch.nn.functional.kl_div(after, before, reduction="batchmean", log_target=True)
    assert scores["divergence"] == pytest.approx(float(divergence), rel=1e-3)


def test_the_target_goes_to_the_sensitive_layers(here):
    write_published(Path("model"))
    tensors = tensors_of("model")
    quiet = {name.replace(".", "__"): each / 100 for name, each in tensors.items() if "o_proj" in name}
    edit_tensors("model", **quiet)
    assert 6 < quantize(target_bits=7.3)["layer_bits"] <= 7.35
    schemes = open_model("out").description.quantization.schemes
    assert all(each.bits == 4 for name, each in schemes.items() if "self_attn" in name)
    assert all(each.bits == 8 for name, each in schemes.items() if "mlp" in name)


@pytest.mark.parametrize("method", METHODS)
def test_zero_groups_dead_channels_one_sentence_and_odd_widths_give_finite_scales(here, caplog, method):
    write_published(Path("model"), intermediate_size=96)
    tensors = tensors_of("model")
    tensors[f"{UP}.weight"][:5] = 0
    tensors["model.layers.0.input_layernorm.weight"][7] = 0
    tensors["model.layers.1.post_attention_layernorm.weight"][:] = 0
    edit_tensors("model", **tensors)
    write_lines(Path("text"), ["one two"] * 200)
    quantize(method=method, **({} if method == "int8" else {"group_size": 64}))
    assert all(each.isfinite().all() for each in tensors_of("out").values())
    assert distance(our_logits("out"), our_logits("model")) < 0.6
    said = {
        "groups of 32": method in METHODS[3:],
        "always zero": method in METHODS[4:],
        "more damping": method == "gptq",
        "no damping fixes": method == "gptq",
    }
    assert {text: text in caplog.text for text in said} == said


def test_gpt2_in_groups_is_a_trainkit_model(here, caplog):
    write_published(Path("model"), "gpt2")
    assert quantize(method="gptq", bits=8)["layout"] == "trainkit" and "Only trainkit can load" in caplog.text
    assert distance(our_logits("out"), our_logits("model")) < 0.02


@pytest.mark.parametrize("method", ["nf4", "int8", "gptq", "awq_gemm"])
def test_a_translation_run_is_calibrated_on_its_own_data_and_still_translates(trained, here, method):
    files = {"eval": trained.folder / "valid.src", "eval_tgt": trained.folder / "valid.tgt"}
    report = trainkit.quantize(trained.run, "out", method=method, window=24, windows=20, **files)
    scores, row = report["eval"], trainkit.evaluate("out", *files.values())
    assert (scores["bleu_after"], scores["perplexity_after"]) == pytest.approx(
        (row["bleu"], row["perplexity"])
    )
    assert scores["bleu_after"] > scores["bleu_before"] - 10 and len(packed_layers("out")) == 16
    shutil.move("out", "small")
    assert_refused("is quantized", trainkit.merge, ["small", trained.run], "out")
    assert_refused(
        "add --calibration-tgt", trainkit.quantize, trained.run, "out", method="awq", calibration="text"
    )


def test_an_adapter_is_folded_in_with_its_end_tokens_template_and_added_tokens(make_tuning):
    tuning = make_tuning("qwen2", dtype=torch.bfloat16)
    ends = [tuning.tokens - 1, tuning.tokens - 3]
    edit_json("base/generation_config.json", eos_token_id=ends)
    tuning.train("added_tokens=[<tool>]")
    trainkit.quantize("run", "out", method="gptq", bits=8, window=32, windows=4)
    assert distance(our_logits("out"), our_logits("run")) < 0.05
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.chat_template, tokenizer.encode("<tool>")) == (CHATML, [tuning.tokens])
    assert in_transformers("out").generation_config.eos_token_id == ends
    assert tensors_of("out")["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("method", ["nf4", "rtn"])
def test_lora_on_a_quantized_model_is_lora_on_its_unpacked_weights(tuning, caplog, method):
    quantize("base", "small", method)
    trainkit.export("small", "unpacked")
    assert "quantization_config" not in json_of("unpacked/config.json")
    tuning.train("training.train_from=unpacked", run="plain")
    held = [
        trainkit.check(tuning.recipe_file, [f"training.train_from={each}"]) for each in ("small", "unpacked")
    ]
    assert held[0]["memory_bytes"]["base"] < held[1]["memory_bytes"]["base"] - 200_000
    for steps in (2, 4):
        tuning.train(
            "training={train_from: small, quant_layers: mlp, quant_type: bnb_FP4}",
            f"training.train_steps={steps}",
        )
    assert "quantized already" in caplog.text
    assert len(packed_layers("run")) == 14
    assert_same_logits(our_logits("run"), our_logits("plain"))
    assert_same_logits(their_logits(load_oracle(tuning.export("folded"))), our_logits("run"))
    assert_same_logits(our_logits(tuning.export("adapter", format="peft")), our_logits("run"))


def test_an_awq_type_trains_over_the_base_rounded_in_groups(tuning):
    quantize("base", "small", group_size=16, dtype="fp16")
    tuning.train(
        "training={quant_layers: all-linear, quant_type: awq_gemv, group_size: 16, learning_rate: 0}"
    )
    ours, theirs = packed_layers("run"), packed_layers("small")
    assert len(ours) == 14 and all(
        one.values.equal(other.values) for one, other in zip(ours, theirs, strict=True)
    )


@pytest.mark.parametrize(("kind", "within"), [("bf16", 0.02), ("fp16", 0.003), ("int8", 0.02)])
def test_other_types_to_compute_in(here, trained, kind, within):
    write_published(Path("model"))
    quantize()
    for name in ("model", "out")[: 1 if kind == "int8" else 2]:
        exact, found = (
            trainkit.evaluate(name, "text", windows=1, compute_dtype=each)["nll"] for each in ("fp32", kind)
        )
        assert 0 < abs(found - exact) < within
        assert len(list(trainkit.predict(name, ["one"], max_length=3, compute_dtype=kind))) == 1
    assert list(trainkit.predict(trained.run, ["dog"], compute_dtype=kind)) == ["Hund"]
    assert len(packed_layers("model", compute_dtype=kind)) == (14 if kind == "int8" else 0)


SLIPS = {
    "model --method gtpq": "did you mean `gptq`",
    "model --method nf4 --bits 8": "nf4 takes --bits 4",
    "model --method rtn --bits 5": "--bits 2 or 3 or 4 or 8",
    "model --method nf4 --group-size 128": "does not take --group-size",
    "model --method awq_gemm --symmetric": "does not take --symmetric",
    "model --method rtn --group-size -5": "--group-size must be",
    "model --method fp8 --group-size 64": "does not take --group-size",
    "model --method w8a8 --lm-head": "does not take --lm-head",
    "model --method gptq --calibration empty": "empty",
    "model --method gptq --calibration blank": "only empty lines",
    "model --method gptq --calibration text --fields text=body": "what kind of table",
    "model --method gptq --calibration missing": "missing",
    "model --method gptq --calibration text --window 999": "at most 256",
    "model --method gptq --calibration text --windows 0": "at least 1",
    "model --method rtn --calibration text --target-bits 2": "2 bits take 2.4",
    "model --method rtn --eval missing": "missing",
    "model --method rtn --eval-tgt text": "the file of their sources",
    "small --method rtn": "quantized already",
    "broken --method nf4": "holds NaN",
}


def test_slips_are_refused_and_leave_nothing(here, capsys):
    for name in ("model", "broken"):
        write_published(Path(name))
    edit_tensors("broken", **{f"{UP}.weight": torch.full((128, 64), torch.nan)})
    quantize(output="small")
    Path("empty").touch()
    write_lines(Path("blank"), ["", " "])
    for arguments, message in SLIPS.items():
        assert run(["quantize", *arguments.split(), "-o", "out"]) == 2, arguments
        assert message in capsys.readouterr().err and not list(Path().glob("*out*"))
    assert run(["evaluate", "small", "--src", "text", "--compute-dtype", "int8"]) == 2
    assert run(["quantize", "model", "--method", "int8", "-o", "out", "--eval", "text"]) == 0
    shown = [line.split("  ")[0] for line in capsys.readouterr().out.splitlines()]
    assert shown == ["Output", "Size", "Bits per weight", "Perplexity", "Divergence"]


@pytest.mark.parametrize("option", ["calibration", "eval"])
def test_force_spares_a_data_file_in_the_output(here, option):
    write_published(Path("model"))
    quantize()
    kept = Path(shutil.copy("text", "out/text.txt"))
    with pytest.raises(trainkit.UserError, match="holds an input"):
        quantize(method="gptq", force=True, **{option: kept})
    assert kept.exists()


def test_fields_are_for_whichever_file_is_a_table(here):
    write_published(Path("model"))
    write_lines(Path("pairs.csv"), ["ask,say", "one two,three"])
    fields = {"prompt": "ask", "response": "say"}
    assert (
        quantize(method="gptq", calibration="pairs.csv", eval="text", fields=fields)["eval"]["tokens"] == 512
    )


def test_each_option_with_no_effect_is_reported_once(here, trained, caplog):
    def idle(model, **options):
        caplog.clear()
        trainkit.quantize(model, "out", force=True, **{"method": "rtn"} | options)
        return [each.split()[0] for each in caplog.messages if "has no effect" in each]

    write_published(Path("model"))
    fields = {"text": "body"}
    assert idle("model", calibration="text", window=8, src_lang="en") == [
        "--calibration",
        "--window",
        "--src-lang",
    ]
    with pytest.raises(trainkit.UserError, match="--src-lang cannot act"):
        idle("model", eval="text", windows=1, src_lang="en")
    assert idle(trained.run, method="gptq", windows=1, fields=fields) == ["--fields"]
    pair = write_lines(Path("pair"), ["dog"])
    assert idle(trained.run, eval=pair, eval_tgt=pair, windows=1, fields=fields) == ["--windows", "--fields"]


def test_a_quantized_model_that_trainkit_would_misread_is_refused(here):
    write_published(Path("model"))
    quantize(output="small", group_size=32)
    config = json_of("small/config.json")["quantization_config"]
    for old, new, message in [
        ('"compressed-tensors"', '"hqq"', "lacks quant_method: hqq"),
        ('"num_bits": 4', '"num_bits": 5', "lacks num_bits: 5"),
        ('"num_bits": 4', '"num_bits": 3', "do not fit config.json"),
        ('"num_bits": 4', '"num_bits": 8', "do not fit config.json"),
        ('"group_size": 32', '"group_size": 16', "do not fit config.json"),
        ('"group_size": 32', '"group_size": 32, "actorder": "group"', "lacks actorder"),
        ('"targets"', '"input_activations": {"num_bits": 8}, "targets"', "beside quantized activations"),
        ('"symmetric": false', '"symmetric": true', "do not fit config.json"),
        ('["lm_head"]', "[]", "lm_head do not fit"),
    ]:
        edit_json("small/config.json", quantization_config=json.loads(json.dumps(config).replace(old, new)))
        assert_refused(message, our_logits, "small")


@pytest.mark.parametrize(
    ("family", "tied", "options"),
    [
        ("llama", True, {"method": "rtn"}),
        ("llama", False, {"method": "rtn", "bits": 8}),
        ("qwen3", True, {"method": "awq", "target_bits": 6.5}),
    ],
)
def test_the_output_layer_is_quantized_on_request(here, family, tied, options):
    write_published(Path("model"), family, tie_word_embeddings=tied)
    plain, report = quantize(output="plain", **options), quantize(lm_head=True, **options)
    ours = our_logits("out")
    assert_same_logits(ours, their_logits(in_transformers("out")))
    assert 1e-4 < distance(ours, our_logits("plain")) < 0.02
    assert len(packed_layers("out")) == len(packed_layers("plain")) + 1
    assert report["bytes_before"] == plain["bytes_before"]
    assert tensors_of("out")["model.embed_tokens.weight"].equal(
        tensors_of("model")["model.embed_tokens.weight"]
    )


def test_a_translation_model_s_shared_embeddings_stay_whole_beside_a_quantized_output_layer(here):
    write_published(Path("model"), "m2m_100")
    quantize(output="plain", bits=8)
    quantize(bits=8, lm_head=True)
    assert 1e-4 < distance(our_logits("out"), our_logits("plain")) < 0.02
    with pytest.raises(trainkit.UserError, match=r"nf4 does not take --lm-head; .* or choose rtn"):
        quantize(output="refused", method="nf4", lm_head=True)


def test_a_quantized_output_layer_leaves_source_and_target_their_one_embedding(project):
    project.train("share_vocab=true", "model={share_embeddings: true, share_decoder_embeddings: true}")
    trainkit.quantize(project.run, project.folder / "out", method="rtn", lm_head=True)
    architecture = open_model(project.folder / "out").description.architecture
    assert (architecture.share_embeddings, architecture.share_decoder_embeddings) == (True, False)
