"""Models from other libraries, each built and called as its own README does, and then exported.

Usage: libraries.py [WORD ...]. Prints a Markdown table. Weights are random but for the hub models.
The libraries are no dependencies of the kit, so a case whose library is missing is skipped.

A case gives what its library hands over, and a function that uses it, called once for each size.
All calls but the last are recorded and exported. The last judges the file, through plain PyTorch
and plain ONNX Runtime.
"""

import copy
import importlib.util
import multiprocessing
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kit  # isort: skip (it turns ONNX Runtime's telemetry off)
import numpy as np
import onnxruntime as ort
import torch
from torch import nn

from kit.core.datafiles import sample_photo
from kit.models.calling import trees
from kit.models.calling.borrowing import unwrap

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
SECONDS = 400
TEXTS = ["A short one.", "This sentence is a good deal longer.", "And one more, of middle length."]
Case = tuple[Any, Callable[[int], Any]]
CASES: dict[str, Callable[[], Case]] = {}


def case(library: str, name: str) -> Callable[..., Any]:
    return lambda build: CASES.setdefault(f"{library}: {name}", build)


def on_pictures(model: nn.Module, *shape: int) -> Case:
    """The usual README: a batch of noise. Batch norms first see some, so that it responds."""
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, *shape))
    return model.eval(), lambda n: model(torch.randn(n + 1, *shape))


def photo(n: int) -> Any:
    from PIL import Image

    return Image.fromarray(sample_photo()[20 * n :, 90 * n :])


def yolo(name: str) -> Case:
    from ultralytics import YOLO

    model = YOLO(name)
    on_pictures(model.model, 3, 160, 160)
    return model, lambda n: model(photo(n), imgsz=160)


case("ultralytics", "YOLO11n")(lambda: yolo("yolo11n.yaml"))
case("ultralytics", "YOLOv8n-seg")(lambda: yolo("yolov8n-seg.yaml"))


def pipeline(task: str, name: str, given: Callable[[int], Any]) -> Case:
    import transformers

    made = transformers.pipeline(task, name)
    return made, lambda n: made(given(n))


SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
case("transformers", "sentiment")(lambda: pipeline("text-classification", SST, TEXTS.__getitem__))
case("transformers", "ResNet-50")(
    lambda: pipeline("image-classification", "microsoft/resnet-50", photo)
)


@case("transformers", "wav2vec 2.0")
def speech() -> Case:
    def sound(n: int) -> np.ndarray:
        return np.random.default_rng(n).normal(0, 0.1, 8000 + 3000 * n).astype(np.float32)

    return pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h", sound)


@case("sentence_transformers", "MiniLM")
def sentences() -> Case:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return model, lambda n: model.encode(TEXTS[: n + 1])


@case("sentence_transformers", "cross-encoder")
def reranker() -> Case:
    from sentence_transformers import CrossEncoder

    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    return model, lambda n: model.predict([("Which is it?", text) for text in TEXTS[: n + 1]])


BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}


@case("diffusers", "DDPM pipeline")
def ddpm() -> Case:
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    down, up = ("DownBlock2D", "AttnDownBlock2D"), ("AttnUpBlock2D", "UpBlock2D")
    unet = UNet2DModel(16, down_block_types=down, up_block_types=up, **BLOCKS)
    made = DDPMPipeline(unet, DDPMScheduler())
    return made, lambda n: made(batch_size=n + 1, num_inference_steps=2)


@case("diffusers", "conditional UNet")
def conditional() -> Case:
    from diffusers import UNet2DConditionModel

    down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
    unet = UNet2DConditionModel(
        16, down_block_types=down, up_block_types=up, cross_attention_dim=24, **BLOCKS
    ).eval()
    return unet, lambda n: unet(
        torch.randn(n + 1, 4, 16, 16), torch.tensor(900 - n), torch.randn(n + 1, 7, 24)
    )


@case("diffusers", "VAE")
def vae() -> Case:
    from diffusers import AutoencoderKL

    down, up = ("DownEncoderBlock2D",) * 2, ("UpDecoderBlock2D",) * 2
    return on_pictures(AutoencoderKL(down_block_types=down, up_block_types=up, **BLOCKS), 3, 32, 32)


def agent(kind: str, world: str) -> Case:
    import stable_baselines3

    made = getattr(stable_baselines3, kind)("MlpPolicy", world)
    shape = made.observation_space.shape
    return made, lambda n: made.policy(torch.randn(n + 1, *shape), deterministic=True)


case("stable_baselines3", "PPO")(lambda: agent("PPO", "CartPole-v1"))
case("stable_baselines3", "SAC")(lambda: agent("SAC", "Pendulum-v1"))
case("stable_baselines3", "DQN")(lambda: agent("DQN", "CartPole-v1"))


def graph(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(9 + 7 * n, 8), torch.randint(9 + 7 * n, (2, 30 + 11 * n))


def graph_network(kind: str) -> Case:
    import torch_geometric

    model = getattr(torch_geometric.nn, kind)(8, 16, 2, 3).eval()
    return model, lambda n: model(*graph(n))


case("torch_geometric", "GCN")(lambda: graph_network("GCN"))
case("torch_geometric", "GAT")(lambda: graph_network("GAT"))


@case("torch_geometric", "a batch of graphs")
def graph_batch() -> Case:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import SAGEConv, global_mean_pool

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.conv, self.head = SAGEConv(8, 16), nn.Linear(16, 3)

        def forward(self, data: Any) -> torch.Tensor:
            nodes = self.conv(data.x, data.edge_index).relu()
            return self.head(global_mean_pool(nodes, data.batch))

    model = Classifier().eval()
    return model, lambda n: model(Batch.from_data_list([Data(*graph(i)) for i in range(n + 2)]))


@case("lightning", "autoencoder")
def autoencoder() -> Case:
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 3))

        def predict_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.encoder(batch.flatten(1))

    model, trainer = Lit(), lightning.Trainer(logger=False, enable_progress_bar=False)
    loader = torch.utils.data.DataLoader
    return model, lambda n: trainer.predict(model, loader(torch.rand(n + 1, 28, 28), n + 1))


def built(path: str, *args: Any, **kwargs: Any) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)(*args, **kwargs)


SMP = "segmentation_models_pytorch"
case(SMP, "U-Net")(
    lambda: on_pictures(built(f"{SMP}.Unet", "resnet18", encoder_weights=None), 3, 64, 64)
)
case(SMP, "FPN")(
    lambda: on_pictures(built(f"{SMP}.FPN", "resnet18", encoder_weights=None), 3, 64, 64)
)
case("monai", "3-D U-Net")(
    lambda: on_pictures(
        built("monai.networks.nets.UNet", 3, 1, 2, (8, 16, 32), (2, 2)), 1, 16, 16, 16
    )
)
case("monai", "SegResNet")(
    lambda: on_pictures(built("monai.networks.nets.SegResNet", 2), 1, 32, 32)
)
case("kornia", "Sobel")(lambda: on_pictures(built("kornia.filters.Sobel"), 3, 32, 32))
case("kornia", "HardNet")(lambda: on_pictures(built("kornia.feature.HardNet", False), 1, 32, 32))
VIT = {"image_size": 64, "patch_size": 16, "num_classes": 10, "dim": 64, "depth": 2, "heads": 4}
case("vit_pytorch", "ViT")(
    lambda: on_pictures(built("vit_pytorch.ViT", **VIT, mlp_dim=128), 3, 64, 64)
)
case("timm", "MobileNetV4")(
    lambda: on_pictures(built("timm.create_model", "mobilenetv4_conv_small"), 3, 96, 96)
)


@case("x_transformers", "decoder")
def decoder() -> Case:
    from x_transformers import Decoder, TransformerWrapper

    layers = Decoder(dim=32, depth=2, heads=2)
    model = TransformerWrapper(num_tokens=200, max_seq_len=128, attn_layers=layers).eval()
    return model, lambda n: model(torch.randint(200, (1, 9 + 4 * n)))


@case("peft", "LoRA on BERT")
def lora() -> Case:
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    base = BertForSequenceClassification(
        BertConfig(vocab_size=99, hidden_size=48, num_hidden_layers=1)
    )
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    return model, lambda n: model(input_ids=torch.randint(99, (n + 1, 5 + 3 * n)))


@case("open_clip", "image tower")
def clip() -> Case:
    from open_clip import CLIP

    vision = {"image_size": 64, "layers": 2, "width": 64, "patch_size": 16}
    model = CLIP(32, vision, {"vocab_size": 99, "width": 32, "heads": 2, "layers": 1}).eval()
    return model.visual, lambda n: model.encode_image(torch.randn(n + 1, 3, 64, 64))


def is_right(model: nn.Module, call: Any, path: Path) -> bool:
    session = ort.InferenceSession(path)
    feeds = zip(session.get_inputs(), call.values, strict=True)
    got = session.run(None, {port.name: tensor.numpy() for port, tensor in feeds})
    args, kwargs = copy.deepcopy((call.args, call.kwargs))
    with torch.no_grad():
        wanted = [t.numpy() for _, t in trees.result_leaves(model.eval()(*args, **kwargs))]
    return all(
        a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-3 * np.abs(b).max(initial=0))
        for a, b in zip(got, wanted, strict=True)
    )


def try_one(name: str) -> tuple[str, str]:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    holder, use = CASES[name]()
    with tempfile.TemporaryDirectory() as folder:
        try:
            with kit.record(holder) as calls:
                use(0), use(1)
            result = kit.export(holder, calls, Path(folder, "model.onnx"))
        except kit.KitError as error:
            return "refused", " ".join(str(error).split())
        if not result.ok:
            return result.status, result.message
        with kit.record(holder) as unseen:
            use(2)
        right = is_right(unwrap(holder), unseen.made[-1], result.path)
        return "passed" if right else "WRONG", result.attempts[-1].removesuffix(": passed")


def main() -> None:
    verdicts = []
    print("| Model | Export | How, or what went wrong | Seconds |\n|---|---|---|---|")
    for name in (name for name in CASES if any(word in name for word in sys.argv[1:] or [""])):
        if not importlib.util.find_spec(name.partition(":")[0]):
            continue
        start = time.monotonic()
        with multiprocessing.get_context("fork").Pool(1) as pool:  # a crash costs one row
            try:
                verdict, remark = pool.apply_async(try_one, (name,)).get(SECONDS)
            except Exception as error:
                verdict, remark = "CRASHED", f"{type(error).__name__}: {error}"
        verdicts.append(verdict)
        print(
            f"| {name} | {verdict} | {remark[:400]} | {time.monotonic() - start:.0f} |", flush=True
        )
    counts = (f"{verdicts.count(verdict)} {verdict}" for verdict in sorted(set(verdicts)))
    print(f"\nOf {len(verdicts)}: {', '.join(counts)}.")


if __name__ == "__main__":
    main()
