"""A transformers model, with its head and in float32, and with no code from its repository."""

import re
from typing import Any

import torch
from torch import nn

from kit.core.errors import KitError, require
from kit.render.blocks import listed

# Earlier releases can run a repository's code unasked: CVE-2026-4372 and CVE-2026-5241.
_SAFE_FROM = (5, 5)
_PLACE = ("subfolder", "revision", "token", "cache_dir", "force_download", "local_files_only")
_FILES = ("variant", "use_safetensors")


def from_transformers(
    name: str, pretrained: bool, arguments: dict[str, Any], notes: list[str]
) -> nn.Module:
    transformers = require("transformers", f"hf:{name}")
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _SAFE_FROM:
        raise KitError(
            f"transformers {transformers.__version__} can run a repository's code unasked. "
            'Update it with: python -m pip install "transformers>=5.5"'
        )
    settings = arguments | {"trust_remote_code": False}
    place = {key: settings.pop(key) for key in _PLACE if key in settings}
    files = {key: settings.pop(key) for key in _FILES if key in settings}
    # Half precision is only how the weights were stored, and ONNX Runtime can't run bfloat16.
    dtype = settings.pop("dtype", settings.pop("torch_dtype", torch.float32))
    stated, _ = transformers.PreTrainedConfig.get_config_dict(name, **place)
    # The class that the checkpoint was saved from has its head; AutoModel would drop it.
    saved_as = (stated.get("architectures") or [""])[0]
    kind = getattr(transformers, saved_as, None)
    known = kind if saved_as else stated.get("model_type") in transformers.CONFIG_MAPPING
    if "auto_map" in stated and not known:
        raise KitError(
            f"{name} needs Python code from its own repository, which the kit never runs. If you "
            "trust that code, load the model with transformers (from_pretrained, with "
            "trust_remote_code=True), and give the kit the module."
        )
    if saved_as and not kind:
        notes.append(f"transformers has no class {saved_as}, so the model was built with no head.")
    config = transformers.AutoConfig.from_pretrained(name, **place, **settings)
    if not pretrained:
        model = kind(config) if kind else transformers.AutoModel.from_config(config)
        return model.to(getattr(torch, dtype, None) if isinstance(dtype, str) else dtype)
    model, report = (kind or transformers.AutoModel).from_pretrained(
        name,
        config=config,
        dtype=dtype,
        trust_remote_code=False,
        output_loading_info=True,
        **place,
        **files,
    )
    if unused := _layers(report["unexpected_keys"]):
        notes.append(f"{type(model).__name__} has no place for the stored {unused}, now left out.")
    if missing := _layers(report["missing_keys"]):
        notes.append(f"The checkpoint lacks {missing}, so the model has random weights there.")
    return model


def _layers(weights: list[str]) -> str:
    used = (name for name in weights if "num_batches_tracked" not in name)  # a count of training
    layers = sorted({name.rpartition(".")[0] or name for name in used})
    return listed(layers if len(layers) < 5 else [*layers[:3], f"{len(layers) - 3} more layers"])
