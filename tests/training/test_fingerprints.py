"""A fingerprint follows the options that decide the batches or a score, and no option that came later."""

import json

import pytest
from pydantic import create_model

from trainkit.data.corpus.corpora import Corpora
from trainkit.training.run.fingerprints import fingerprints
from trainkit.training.run.fingerprints_v1 import fingerprints_v1

KEYS = "transforms=[clean, prefix, tokendrop]", "training.early_stopping_criteria=bleu"
PARTS = ("stream", "run_length", "ranking")


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def differing(request, project):
    """The parts in which a recipe differs from the one with `KEYS`, as a manifest would store that."""
    with project.stream(*KEYS) as (_, codec):

        def of(recipe):
            arguments = recipe, Corpora.open(recipe), codec
            return fingerprints_v1(*arguments) if request.param == 1 else fingerprints(*arguments, 3)

        stored = json.loads(json.dumps(of(project.recipe(*KEYS))))
    return lambda recipe: [part for part in PARTS if of(recipe)[part] != stored[part]]


def test_each_change_outdates_just_what_depends_on_it(project, differing):
    changes = {
        "training={learning_rate: 1e-4, num_workers: 1, valid_batch_size: 9, score_threshold: 0.1}": [],
        "transforms_configs.uppercase.upper_corpus_ratio=1": [],
        "inference={beam_size: 5, batch_size: 3}": [],
        "seed=8": ["stream"],
        "training.batch_size=65": ["stream"],
        "training.bucket_size=65": ["stream"],
        "data.main.same_word=false": ["stream"],
        "transforms_configs.clean.avg_tok_max=20": ["stream"],
        "transforms_configs.tokendrop.tokendrop_temperature=2": ["stream"],
        "training.epochs=2": ["run_length"],
        "inference.beam_size=2": ["ranking"],
        "inference.min_p=0.1": ["ranking"],
        "data.valid.src_prefix=x": ["ranking"],
        "training.context_length=40": ["stream", "ranking"],
    }
    assert {change: differing(project.recipe(*KEYS, change)) for change in changes} == changes


def with_new_option(section, **values):
    newer = create_model("Newer", __base__=type(section), new_option=(int, 1))
    return newer(**section.model_dump(exclude_unset=True), **values)


def test_a_later_option_counts_only_when_it_is_off_its_default(project, differing):
    recipe = project.recipe(*KEYS)

    def newer(**values):
        options = recipe.transforms_configs
        options = options.model_copy(update={"tokendrop": with_new_option(options.of("tokendrop"), **values)})
        inference = with_new_option(recipe.inference, **values)
        return recipe.model_copy(update={"transforms_configs": options, "inference": inference})

    assert differing(newer()) == differing(newer(new_option=1)) == []
    assert differing(newer(new_option=2)) == ["stream", "ranking"]
