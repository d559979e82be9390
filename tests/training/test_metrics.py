"""What becomes of reported values that are not numbers."""

import numpy as np

from tunekit.training.metrics import split_metrics


def test_a_numpy_string_stays_text_and_an_array_gives_only_its_shape():
    metrics, others = split_metrics({"loss": np.float32(0.5), "label": np.array(["cat"])[0], "logits": np.ones((2, 3))})

    assert metrics == {"loss": 0.5}
    assert others == {"label": "cat", "logits": "an array of shape (2, 3)"}
    assert type(others["label"]) is str
