"""Small teaching models. They need no download, and their outputs follow their inputs."""

from collections.abc import Callable

from torch import nn

from kit.models.gallery import small

GALLERY: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "cnn": (small.SmallCnn, "Image classifier: three convolutions, any size"),
    "digits": (small.Digits, "Classifier for 28x28 grey images, and no other size"),
    "mlp": (small.Mlp, "Two linear layers for rows of 20 numbers"),
    "unet": (small.UNet, "Segmentation with skip connections; sides are multiples of 4"),
    "text": (small.TextClassifier, "Transformer with two inputs: token ids and a mask"),
    "lstm": (small.Forecaster, "LSTM over a series of any length"),
}
