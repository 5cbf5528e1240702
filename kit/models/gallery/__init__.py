"""Teaching models. They need no download, and their outputs follow their inputs."""

from collections.abc import Callable

from torch import nn

from kit.models.gallery import small, yolo

GALLERY: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "cnn": (small.SmallCnn, "Image classifier: three convolutions, any size"),
    "digits": (small.Digits, "Classifier for 28x28 grey images, and no other size"),
    "mlp": (small.Mlp, "Two linear layers for rows of 20 numbers"),
    "unet": (small.UNet, "Segmentation with skip connections; sides are multiples of 4"),
    "text": (small.TextClassifier, "Transformer with two inputs: token ids and a mask"),
    "lstm": (small.Forecaster, "LSTM over a series of any length"),
    "yolov3-tiny": (yolo.YoloV3Tiny, "Full-size Darknet detector with two scales"),
    "yolov3-spp": (yolo.YoloV3Spp, "Full-size Darknet detector, 63 million parameters"),
    "yolov5s": (yolo.YoloV5s, "Full-size detector in the shape of YOLOv5s"),
    "yolov7-tiny": (yolo.YoloV7Tiny, "Full-size detector in the shape of YOLOv7-tiny"),
}
