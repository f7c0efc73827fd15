"""Writes a merge of runs on a published base as a Hugging Face folder, which keeps the runs' settings.

The merge itself is under the native names, so that its filters and seeds do not depend on the layout.
"""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import torch

from trainkit.config.merge import MERGE_FILE
from trainkit.console import quiet
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.exporting.hf import write_hf_model
from trainkit.formats.hf.folder import hf_config
from trainkit.formats.hf.own_settings import add_own_settings
from trainkit.formats.opening import open_model
from trainkit.merging.engine import Output
from trainkit.storage import scratch_beside

logger = logging.getLogger(__name__)

_STAYS_NATIVE = "The output is a trainkit folder, which transformers cannot open: %s"


def is_publishable(output: Output) -> bool:
    """Whether it is a native merge that its base's family can hold with nothing lost."""
    description = output.description
    if not (description and description.lineage and isinstance(description.codec, HFCodec)):
        return False
    if description.architecture.add_estimator:
        logger.warning(_STAYS_NATIVE, "no family has an estimator")
        return False
    try:
        with quiet():
            hf_config(description)
    except UserError as error:
        logger.warning(_STAYS_NATIVE, error)
        return False
    return True


def write_published(output: Output, folder: Path, draft: Path, device: torch.device) -> bool:
    """Fills the `draft` of `folder`. Returns False if it had to stay a trainkit folder after all."""
    with scratch_beside(folder) as native:
        output.write(native, device)
        # As a Hugging Face model, each of its tensors keeps its dtype.
        model = replace(open_model(native), is_hf=True)
        try:
            write_hf_model(model, draft, None, original_base=False)
        except UserError as error:  # Only its files show whether transformers would tokenize alike.
            logger.warning(_STAYS_NATIVE, error)
            for each in list(draft.iterdir()):
                shutil.rmtree(each) if each.is_dir() else each.unlink()
            for each in list(native.iterdir()):
                each.rename(draft / each.name)
            return False
        add_own_settings(draft, model.description)
        shutil.copyfile(native / MERGE_FILE, draft / MERGE_FILE)
    codec = model.description.codec
    if own := [name for name in codec.transforms if name != codec.tokenizer_name]:
        message = "Only trainkit applies these transforms of the model, which its config.json describes: %s"
        logger.warning(message, ", ".join(own))
    return True
