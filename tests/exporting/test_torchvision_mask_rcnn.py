import pytest
import torch
from detecting import (
    assert_same_detections,
    normalise_each_layer,
    photos,
    slim_mask_rcnn,
    threshold_between,
)

import kit


@pytest.mark.slow
def test_mask_rcnn_exports_with_free_sizes(tmp_path):
    sizes = {"min_size": 192, "max_size": 320, "rpn_post_nms_top_n_test": 40}
    model = slim_mask_rcnn(**sizes)
    normalise_each_layer(model, lambda: model(photos()[:1]))
    with torch.no_grad():
        model.roi_heads.score_thresh = threshold_between(
            [model([x])[0]["scores"] for x in photos()]
        )
    result = kit.export(model, path=tmp_path / "model.onnx")
    assert result.ok
    assert result.inputs[0].shape == (3, "height", "width")
    assert [port.name for port in result.outputs] == ["boxes", "labels", "scores", "masks"]
    with torch.no_grad():
        counts = [assert_same_detections(result.path, x, model([x])[0].values()) for x in photos()]
    assert len(set(counts)) == 3
    assert min(counts) > 0
    assert not [f for f in kit.check(result.path).findings if f.severity == "error"]
