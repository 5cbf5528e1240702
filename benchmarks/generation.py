"""Greedy decoding with the kit's files in ONNX Runtime, beside transformers' `generate`.

python benchmarks/generation.py [HUB_NAME ...]

It downloads the models. Each is exported in a process of its own, whose peak memory is measured.
A time per token is the median of 16 steps after a prompt of that length.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import kit  # isort: skip (it turns ONNX Runtime's telemetry off)
import torch
import transformers
from check import whole_process

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))
from generating import Generator

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
EXPORT = "import kit; assert kit.export(kit.load_model({!r}, pretrained=True), path={!r}).ok"
TOKENS = 64


def median_seconds(job: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def export(name: str, path: Path) -> tuple[float, float]:
    path.parent.mkdir()
    return whole_process([sys.executable, "-c", EXPORT.format(f"hf:{name}", str(path))])


def row(name: str, path: Path, seconds: float, peak: float) -> list[str]:
    model = kit.load_model(f"hf:{name}", pretrained=True)
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=TOKENS, pad_token_id=0, decoder_start_token_id=0
    )
    has_encoder = model.config.is_encoder_decoder
    files = Generator(path, path.with_suffix(".encoder.onnx") if has_encoder else None)

    def per_token(context: int) -> float:
        ids = torch.randint(1000, (1, context))
        steps = files.steps({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids)
        next(steps)
        return median_seconds(lambda: next(steps), 16)

    short, long = per_token(16), per_token(256)
    ids = torch.randint(1000, (1, 16))
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    ours = median_seconds(lambda: files.tokens(TOKENS, prompt, ids[:, :1] * 0), 3)
    theirs = median_seconds(lambda: model.generate(**prompt), 3)
    stored = sum(file.stat().st_size for file in path.parent.iterdir())
    return [
        name,
        f"{1000 * short:.1f} ms, {1000 * long:.1f} ms: {long / short:.2f}x",
        f"{ours:.2f} s, {theirs:.2f} s: {theirs / ours:.2f} times as fast",
        f"{seconds:.0f} s, {peak:,.0f} MB",
        f"{stored / sum(weight.nbytes for weight in model.parameters()):.2f}x",
    ]


def main() -> None:
    print(f"| Model | A token after 16, and 256 | {TOKENS} tokens, and `generate` |", end=" ")
    print("Export | Files, to weights |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        names = sys.argv[1:] or MODELS
        paths = {name: Path(folder, str(index), "model.onnx") for index, name in enumerate(names)}
        # Every export comes first, since a child's peak is at least that of this process.
        costs = {name: export(name, path) for name, path in paths.items()}
        for name, path in paths.items():
            print(f"| {' | '.join(row(name, path, *costs[name]))} |", flush=True)


if __name__ == "__main__":
    main()
