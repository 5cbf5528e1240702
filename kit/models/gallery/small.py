"""One small model for each usual kind of input."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class SmallCnn(nn.Module):
    input_size = (3, 64, 64)

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(_conv(3, 16, 2), _conv(16, 32, 2), _conv(32, 64, 2))
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(64, 10)

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(self.pool(self.features(image)).flatten(1))


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 5)
        self.classifier = nn.Linear(8 * 24 * 24, 10)

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(self.conv(image).relu().flatten(1))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(20, 32)
        self.out = nn.Linear(32, 3)

    def forward(self, rows: Tensor) -> Tensor:
        return self.out(self.hidden(rows).relu())


class UNet(nn.Module):
    input_size = (3, 64, 64)

    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.middle = _conv(3, 8), _conv(8, 16), _conv(16, 16)
        self.up2, self.up1 = _conv(32, 8), _conv(16, 8)
        self.upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, image: Tensor) -> Tensor:
        full = self.down1(image)
        half = self.down2(functional.max_pool2d(full, 2))
        quarter = self.middle(functional.max_pool2d(half, 2))
        half = self.up2(torch.cat([self.upsample(quarter), half], dim=1))
        full = self.up1(torch.cat([self.upsample(half), full], dim=1))
        return self.head(full)


class TextClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(1000, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.classifier = nn.Linear(32, 2)

    def forward(self, tokens: Tensor, mask: Tensor) -> dict[str, Tensor]:
        states = self.block(self.words(tokens), src_key_padding_mask=mask == 0)
        return {"logits": self.classifier(states[:, 0])}


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(6, 24, batch_first=True)
        self.out = nn.Linear(24, 6)

    def forward(self, series: Tensor) -> Tensor:
        states, _ = self.lstm(series)
        return self.out(states[:, -1])
