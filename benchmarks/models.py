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
