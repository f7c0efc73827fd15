"""The keys of OpenNMT-py 3.5's recipes, by what becomes of each in a trainkit recipe."""


def _keys(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _each(text: str, reason: str) -> dict[str, str]:
    return dict.fromkeys(text.split(), reason)


# These keep their names, values and defaults. Keys of trainkit's top level stay where they are.
TRAINING = _keys("""
    train_steps single_pass valid_steps save_checkpoint_steps keep_checkpoint save_format early_stopping
    batch_size batch_type batch_size_multiple valid_batch_size bucket_size bucket_size_init
    bucket_size_increment num_workers prefetch_factor accum_count accum_steps normalization optim
    adagrad_accumulator_init adam_beta1 adam_beta2 learning_rate decay_method warmup_steps learning_rate_decay
    start_decay_steps decay_steps max_grad_norm label_smoothing dropout attention_dropout dropout_steps
    average_decay average_every zero_out_prompt_loss use_ckpting pre_word_vecs_enc pre_word_vecs_dec
    world_size gpu_ranks parallel_mode gpu_backend gpu_verbose_level master_ip master_port timeout
""")
MODEL = _keys("heads transformer_ff layer_norm norm_eps add_qkvbias add_ffnbias")
TIES = _keys("share_embeddings share_decoder_embeddings")
FROZEN_EMBEDDINGS = _keys("freeze_word_vecs_enc freeze_word_vecs_dec")
ROTARY = _keys("rotary_interleave rotary_theta rotary_dim")

SHAPE = MODEL + _keys("""
    layers enc_layers dec_layers hidden_size enc_hid_size dec_hid_size rnn_size enc_rnn_size dec_rnn_size
    word_vec_size src_word_vec_size tgt_word_vec_size position_encoding position_encoding_type
    max_relative_positions relative_positions_buckets pos_ffn_activation_fn self_attn_type multiquery num_kv
    sliding_window num_experts num_experts_per_tok parallel_residual shared_layer_norm
""")
OTHER_MODELS = _keys("""
    rnn_type input_feed bridge context_gate global_attention global_attention_function cnn_kernel_width
    bridge_extra_node bidir_edges state_dim n_edge_types n_node n_steps src_ggnn_size
""")
FINE_TUNING = _keys("""
    reset_optim update_vocab override_opts freeze_encoder freeze_decoder lora_layers lora_embedding lora_rank
    lora_alpha lora_dropout quant_layers quant_type w_bit group_size
""")

_SUBWORDS = _keys("""
    src_subword_model tgt_subword_model src_subword_nbest tgt_subword_nbest src_subword_alpha
    tgt_subword_alpha
""")
TRANSFORMS = {
    "sentencepiece": _SUBWORDS,
    "bpe": _SUBWORDS,
    "onmt_tokenize": _SUBWORDS
    + _keys("src_subword_type tgt_subword_type src_onmttok_kwargs tgt_onmttok_kwargs gpt2_pretok"),
    "filtertoolong": _keys("src_seq_length tgt_seq_length"),
    "uppercase": _keys("upper_corpus_ratio"),
    "switchout": _keys("switchout_temperature"),
    "tokendrop": _keys("tokendrop_temperature"),
    "tokenmask": _keys("tokenmask_temperature"),
    "insert_mask_before_placeholder": _keys("response_patterns"),
    "docify": _keys("doc_length max_context"),
    "bart": _keys("""permute_sent_ratio rotate_ratio insert_ratio random_ratio mask_ratio mask_length
        poisson_lambda replace_length"""),
    "fuzzymatch": _keys("""tm_path fuzzy_corpus_ratio fuzzy_threshold tm_delimiter fuzzy_token
        fuzzymatch_min_length fuzzymatch_max_length"""),
    "inlinetags": _keys("""tags_dictionary_path tags_corpus_ratio max_tags paired_stag paired_etag
        isolated_tag src_delimiter"""),
    "terminology": _keys("""termbase_path src_spacy_language_model tgt_spacy_language_model term_corpus_ratio
        term_example_ratio src_term_stoken tgt_term_stoken tgt_term_etoken term_source_delimiter"""),
}
SPECIAL_TOKENS = ["<unk>", "<blank>", "<s>", "</s>"]

# What trainkit lacks. At a value that turns its feature off, such a key has no effect.
MISSING = {
    **_each(
        "copy_attn copy_attn_type copy_attn_force reuse_copy_attn copy_loss_by_seqlength",
        "trainkit has no copy attention",
    ),
    **_each("coverage_attn lambda_coverage", "trainkit has no coverage attention or coverage loss"),
    **_each(
        "lambda_align alignment_layer alignment_heads full_context_alignment",
        "trainkit does not train on word alignments",
    ),
    **_each(
        "n_src_feats src_feats_defaults feat_merge feat_vec_size feat_vec_exponent reversible_tokenization",
        "trainkit has no source features; remove them from the text",
    ),
    **_each(
        "src_subword_vocab tgt_subword_vocab src_vocab_threshold tgt_vocab_threshold",
        "trainkit does not restrict a subword model to a vocabulary",
    ),
    **_each(
        "lm_prior_model lm_prior_lambda lm_prior_tau",
        "trainkit cannot read OpenNMT-py's checkpoints; name another model as training.lm_prior_model",
    ),
    **_each(
        "learn_subwords learn_subwords_size",
        "only the sentencepiece transform trains a missing model, and src_vocab_size is its size",
    ),
    **_each("exp exp_host", "trainkit does not log to Crayon; see report_to"),
    "generator_function": "trainkit has no sparsemax",
    "aan_useffn": "trainkit has no average attention",
    "truncated_decoder": "trainkit has no truncated backpropagation",
    "default_specials": "trainkit's special tokens are unk_token, pad_token, bos_token and eos_token",
    "loss_scale": "trainkit's fp16 loss scale is always dynamic",
}
OFF = {"generator_function": "softmax", "default_specials": SPECIAL_TOKENS}

IDLE = {
    **_each(
        """src_prefix tgt_prefix src_suffix tgt_suffix src_lang tgt_lang penn norm_quote_commas norm_numbers
        pre_replace_unicode_punct post_remove_control_chars src_eq_tgt same_char same_word scripts_ok
        scripts_nok src_tgt_ratio avg_tok_min avg_tok_max langid""",
        "OpenNMT-py trains with such an option only where a corpus sets it",
    ),
    **_each(
        """beam_size ratio random_sampling_topk random_sampling_topp random_sampling_temp length_penalty alpha
        coverage_penalty beta stepwise_penalty min_length max_length max_length_ratio block_ngram_repeat
        ignore_when_blocking replace_unk ban_unk_token phrase_table n_best with_score model src tgt output gpu
        precision report_time report_align gold_align avg_raw_probs attn_debug align_debug dump_beam""",
        "only onmt_translate reads such an option; give it to `trainkit predict`",
    ),
    **_each(
        """config save_config verbose log_file_level dump_transforms dump_samples num_threads
        vocab_sample_queue_size apex_opt_level data_type model_type embeddings_type""",
        "trainkit needs no such setting",
    ),
    **_each("src_seq_length_trunc tgt_seq_length_trunc", "OpenNMT-py 3.5 accepts but ignores such an option"),
    **dict.fromkeys(OTHER_MODELS, "a transformer has no such part"),
    **dict.fromkeys(ROTARY, "the positions are not rotary"),
    **dict.fromkeys(FINE_TUNING, "there is no train_from"),
    **{key: "no corpus lists its transform" for keys in TRANSFORMS.values() for key in keys},
    "num_experts_per_tok": "there are no experts",
    "position_encoding_type": "position_encoding is off",
    "shared_layer_norm": "parallel_residual is off",
    "dump_preds": "scoring_debug writes into the run folder",
    "save_data": "it is needed only with n_sample",
}

# In any section of a trainkit recipe these would be wrong, or no trainkit user would put them at the top.
TELLTALES = _keys("""
    save_model enc_layers dec_layers encoder_type decoder_type position_encoding model_dtype model_task
    param_init_glorot rnn_size rnn_type enc_hid_size dec_hid_size max_relative_positions pos_ffn_activation_fn
    copy_attn src_subword_model src_onmttok_kwargs src_seq_length
""")
ALL = frozenset([*TRAINING, *TIES, *FROZEN_EMBEDDINGS, *SHAPE, *MISSING, *IDLE, *TELLTALES, "train_from"])
