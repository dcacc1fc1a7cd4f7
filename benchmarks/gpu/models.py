"""ResNet-50 and an encoder of BERT-base's size, with random data. `toy` shrinks them for a CPU."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional

Batch = tuple[torch.Tensor, torch.Tensor]


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.body(x) + self.shortcut(x))


class ResNet(nn.Module):
    """25.6M parameters in 161 tensors."""

    def __init__(self, toy: bool) -> None:
        super().__init__()
        width, blocks, self.classes = (4, (2, 1), 10) if toy else (64, (3, 4, 6, 3), 1000)
        self.images = (2, 3, 16, 16) if toy else (64, 3, 224, 224)
        layers, channels = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
        for stage, count in enumerate(blocks):
            for block in range(count):
                layers.append(_Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.body, self.head = nn.Sequential(*layers), nn.Linear(channels, self.classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(images).mean((2, 3)))

    def batch(self, random: torch.Generator) -> Batch:
        images = torch.randn(self.images, generator=random).contiguous(memory_format=torch.channels_last)
        return images, torch.randint(self.classes, self.images[:1], generator=random)


class Bert(nn.Module):
    """109M parameters. The embedding also makes the predictions."""

    def __init__(self, toy: bool) -> None:
        super().__init__()
        self.words, width, heads, depth = (50, 16, 2, 2) if toy else (30522, 768, 12, 12)
        self.tokens = (2, 8) if toy else (32, 128)
        self.embedding, self.positions = (
            nn.Embedding(self.words, width),
            nn.Parameter(torch.zeros(512, width)),
        )
        nn.init.normal_(self.embedding.weight, std=0.02)
        layers = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True)
            for _ in range(depth)
        )
        self.body = nn.Sequential(nn.LayerNorm(width), *layers)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        states = self.body(self.embedding(tokens) + self.positions[: tokens.shape[1]])
        return functional.linear(states, self.embedding.weight).flatten(0, 1)

    def batch(self, random: torch.Generator) -> Batch:
        inputs, labels = torch.randint(self.words, (2, *self.tokens), generator=random)
        return inputs, labels.flatten()


MODELS = {"ResNet-50": ResNet, "BERT-base": Bert}
