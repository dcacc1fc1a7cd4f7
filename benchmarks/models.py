"""The models whose gradients are reduced."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

Shape = tuple[int, ...]


def resnet_shapes(blocks: Sequence[int]) -> list[Shape]:
    """The parameter shapes of a bottleneck ResNet: (3, 4, 6, 3) is ResNet-50, (3, 4, 23, 3) ResNet-101."""

    def convolution_and_norm(inputs: int, outputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]

    channels = 64
    shapes = convolution_and_norm(3, channels, 7)
    for stage, count in enumerate(blocks):
        width = 64 << stage
        for block in range(count):
            shapes += convolution_and_norm(channels, width, 1)
            shapes += convolution_and_norm(width, width, 3)
            shapes += convolution_and_norm(width, 4 * width, 1)
            if block == 0:  # The shortcut changes shape here.
                shapes += convolution_and_norm(channels, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


class Model(nn.Module):
    """Maps (sequences, tokens, width) to the same shape."""

    width: int


class Encoder(Model):
    """A transformer encoder: 14.2M parameters in 96 tensors."""

    width = 384

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(self.width, 6, 4 * self.width, dropout=0, batch_first=True)
            for _ in range(8)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class ManySmall(Model):
    """400 parameters of 32 or 1,024 elements. Residual, so that no gradient fades into slow denormals."""

    width = 32

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(self.width, self.width) for _ in range(200))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = torch.add(x, layer(x), alpha=0.05)
        return x


class ConvNet(Model):
    """Convolutions with batch norm, over the tokens as a 4 x 4 image: 2.7M parameters in 36 tensors."""

    width = 160

    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(self.width, self.width, 3, padding=1, bias=False),
                nn.BatchNorm2d(self.width),
                nn.ReLU(),
            )
            for _ in range(12)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        image = x.transpose(1, 2).unflatten(2, (4, 4)).contiguous()
        for block in self.blocks:
            image = image + 0.1 * block(image)
        return image.flatten(2).transpose(1, 2)


class Recurrent(Model):
    """A two-layer LSTM, whose 2M parameters get their gradients in two bursts."""

    width = 350

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(self.width, self.width, 2, batch_first=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.lstm(x)[0]


class Embeddings(Model):
    """Four tables of 3.2M parameters each, of which a step touches a few rows."""

    width, rows, sparse = 64, 50_021, False

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.rows, self.width, sparse=self.sparse) for _ in range(4))
        self.head = nn.Linear(self.width, self.width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        keys = (x * 1e6).long() % self.rows
        return self.head(sum(table(keys[..., index]) for index, table in enumerate(self.tables)))


class SparseEmbeddings(Embeddings):
    sparse = True
