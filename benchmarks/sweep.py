"""Export many architectures with no input given, and judge each file without the kit.

Usage: sweep.py [NAME ...]. Prints a Markdown table. Weights are random, and nothing is downloaded.
"""

import multiprocessing
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import kit
import kit.exporting.export
from kit.models.calling.borrowing import borrowed
from kit.models.probing.inference import find_inputs
from kit.runtimes.onnx_runtime import ort  # imported by the kit, with telemetry off

FEW_BOXES = {"num_classes": 3, "min_size": 160, "max_size": 256}
TORCHVISION: dict[str, dict] = {
    **{
        name: {}
        for name in """alexnet googlenet inception_v3 mnasnet0_5 mobilenet_v2 mobilenet_v3_small
        efficientnet_b0 regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1 convnext_tiny
        vit_b_32 lraspp_mobilenet_v3_large deeplabv3_mobilenet_v3_large r3d_18""".split()  # noqa: SIM905
    },
    "raft_small": {},
    "fasterrcnn_mobilenet_v3_large_320_fpn": FEW_BOXES,
    "keypointrcnn_resnet50_fpn": {"min_size": 160, "max_size": 256, "box_detections_per_img": 5},
    "fcos_resnet50_fpn": FEW_BOXES | {"score_thresh": 0.01},
}
TIMM = """test_vit test_byobnet test_convnext test_efficientnet test_nfnet test_resnet test_mambaout
deit_tiny_patch16_224 pit_ti_224 convit_tiny mixer_s32_224 resmlp_12_224 gmlp_ti16_224 lcnet_035
ghostnet_050 dla46_c repvgg_a0 mobilevit_xxs poolformer_s12 pvt_v2_b0 starnet_s050 edgenext_xx_small
levit_128s""".split()  # noqa: SIM905
ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
TEXT = ENCODER | {"vocab_size": 200}
DECODER = TEXT | {"num_key_value_heads": 1}
PAIR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}
PAIR |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
TRANSFORMERS: dict[str, dict] = {
    "BertForSequenceClassification": TEXT,
    "RobertaForMaskedLM": TEXT,
    "AlbertModel": TEXT,
    "ElectraForTokenClassification": TEXT,
    "DebertaV2Model": TEXT,
    "MPNetModel": TEXT,
    "DistilBertForQuestionAnswering": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 64},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 2},
    "GPTNeoXForCausalLM": TEXT,
    "LlamaForCausalLM": DECODER,
    "Qwen2ForCausalLM": DECODER,
    "T5ForConditionalGeneration": {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 1,
        "num_heads": 2,
    },
    "BartModel": PAIR,
    "WhisperModel": PAIR | {"max_source_positions": 50},
    "ViTForImageClassification": ENCODER,
    "Dinov2Model": ENCODER,
    "SegformerForSemanticSegmentation": {"depths": [1, 1, 1, 1]},
    "CLIPModel": {"text_config": ENCODER, "vision_config": ENCODER},
    "Wav2Vec2ForCTC": ENCODER | {"conv_dim": [16] * 7},
    "VideoMAEModel": ENCODER | {"image_size": 64, "num_frames": 4},
}
NAMES = [
    *(f"torchvision:{name}" for name in TORCHVISION),
    *(f"timm:{name}" for name in TIMM),
    *(f"transformers:{name}" for name in TRANSFORMERS),
]
TIME_LIMIT = 400


def build(source: str) -> torch.nn.Module:
    zoo, name = source.split(":")
    if zoo != "transformers":
        return kit.load_model(source, **TORCHVISION.get(name, {}) if zoo == "torchvision" else {})
    kind = getattr(transformers, name)
    return kind(kind.config_class(**TRANSFORMERS[name])).eval()


def tensors(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for branch in tree for leaf in tensors(branch)]
    return [tree] if torch.is_tensor(tree) else []


def file_is_right(model: torch.nn.Module, inputs: kit.Inputs, path: Path) -> bool:
    """New data at a batch that export didn't try, through plain PyTorch and ONNX Runtime."""
    session = ort.InferenceSession(path)
    ports, data = session.get_inputs(), []
    for port, like in zip(ports, inputs.values, strict=True):
        sizes = {"batch": 4, "height": 180, "width": 250}
        shape = [
            sizes.get(size, example - 3) if isinstance(size, str) else size
            for size, example in zip(port.shape, like.shape, strict=True)
        ]
        low, high = int(like.min()), int(like.max())
        data.append(
            torch.rand(shape) if like.is_floating_point() else torch.randint(low, high + 1, shape)
        )
    args, kwargs = inputs.arguments.arguments_with(data)
    with torch.no_grad():
        wanted = [tensor.numpy() for tensor in tensors(model(*args, **kwargs))]
    try:
        got = session.run(None, {p.name: x.numpy() for p, x in zip(ports, data, strict=True)})
    except Exception:
        return False
    if [array.shape for array in got] != [array.shape for array in wanted]:
        return False
    if session.get_outputs()[0].name == "boxes" and len(got[0]):  # in any order
        keys = [np.column_stack([a for a in side if a.ndim < 3]) for side in (wanted, got)]
        order = np.abs(keys[0][:, None] - keys[1][None]).sum(2).argmin(1)
        got = [array[order] for array in got]
    return all(
        np.allclose(a, b, rtol=1e-3, atol=1e-4 * np.abs(b).max(initial=0))
        for a, b in zip(got, wanted, strict=True)
    )


def try_one(source: str) -> tuple[str, str, str]:
    """The input that was found, the verdict, and a remark."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = build(source)
    try:
        with borrowed(model):
            found = find_inputs(model)
        inputs = kit.Inputs(found.args, found.kwargs, found.tensors)
    except kit.KitError as error:
        return "none", "failed", str(error).splitlines()[-3].strip()
    found = ", ".join("x".join(map(str, shape)) for shape in inputs.shapes)
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = kit.export(model, inputs, Path(folder, "model.onnx"))
        except kit.KitError as error:
            return found, "failed", str(error).splitlines()[0]
        if not result.ok:
            return found, result.status, result.message
        right = file_is_right(model, inputs, result.path)
        return found, "passed" if right else "WRONG", result.exporter


def main() -> None:
    names = [name for name in NAMES if any(word in name for word in sys.argv[1:] or [""])]
    print("| Model | Input found | Export | Exporter, or what went wrong |")
    print("|---|---|---|---|")
    rows = []
    for name in names:
        with multiprocessing.get_context("fork").Pool(1) as pool:  # a crash costs one row
            try:
                rows.append(pool.apply_async(try_one, (name,)).get(TIME_LIMIT))
            except Exception as error:
                rows.append(("none", "failed", f"{type(error).__name__}: {error}"))
        cells = [name, *rows[-1][:2], rows[-1][2][:170]]
        print(f"| {' | '.join(cells)} |", flush=True)
    verdicts = [verdict for _, verdict, _ in rows]
    print(
        f"\nOf {len(rows)}: an input for {sum(found != 'none' for found, _, _ in rows)}, "
        f"{verdicts.count('passed')} verified, {verdicts.count('WRONG')} wrong files called passed."
    )


if __name__ == "__main__":
    main()
