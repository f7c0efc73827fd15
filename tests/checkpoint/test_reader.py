"""Reading a saved state of very many tensors, as experts give."""

import torch

from trainkit.checkpoint import tensors as files


def test_small_tensors_are_loaded_together_and_come_in_order(tmp_path, monkeypatch):
    saved = {f"weights.{number}": torch.full((25,), float(number)) for number in range(25)}
    files.save_tensors(tmp_path, saved)
    reader, loads = files.CheckpointReader(tmp_path), []
    fill = reader.fill
    monkeypatch.setattr(files, "_LEAST_FILE_BYTES", 2000)
    monkeypatch.setattr(reader, "fill", lambda batch: (loads.append(len(batch)), fill(batch)))
    found = list(reader.full_tensors(dict.fromkeys(saved, torch.float64)))
    torch.testing.assert_close(found, [each.double() for each in saved.values()])
    assert loads == [10, 10, 5]
