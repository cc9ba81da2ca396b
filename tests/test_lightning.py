"""The guide's Lightning example does what it says."""

import pytest
import torch
from docs.pages import blocks
from torchmetrics.functional.classification import multiclass_jaccard_index


def test_it_logs_the_last_epochs_scores_and_leaves_a_calibration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [block] = [block for block in blocks("docs/guides/own-model.md") if "import lightning" in block.code]
    exec(block.code, names := {})

    images = torch.stack([example["image"] for example in names["validation"]])
    truth, logits = images.argmax(1), names["segmenter"](images)
    logged = names["trainer"].callback_metrics["segmentation/miou"].item()
    assert logged == pytest.approx(multiclass_jaccard_index(logits, truth, 3).item(), abs=1e-5)

    predictions = names["predictor"](list(images))
    covered = torch.stack([each.class_sets for each in predictions]).gather(1, truth[:, None])
    assert covered.float().mean() > 0.88
