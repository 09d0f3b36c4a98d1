"""The MLP and the small CNN."""

from torch import nn

from pyro_vbc.encoders.base import MAX_EARLY_FEATURES, Staged


def mlp(width: int, hidden: int, dim: int, dropout: float, input_dropout: float, last_relu: bool) -> Staged:
    """[B, width] -> [B, dim] through one hidden layer."""
    body = Staged(
        nn.Dropout(input_dropout),
        nn.Linear(width, hidden),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(hidden, dim),
        nn.ReLU() if last_relu else nn.Identity(),
    )
    body.early_stages = 0 if width <= MAX_EARLY_FEATURES else 3
    return body


def cnn(channels: int, height: int, width: int, dim: int, dropout: float, last_relu: bool) -> Staged:
    """[B, channels, height, width] -> [B, dim] through three convolutions, or more for large images."""
    stages: list[nn.Module] = []
    while len(stages) < 3 or height * width > 36:
        out = (32, 64, 128)[min(len(stages), 2)]
        pool = min(height, width) > 4 or height * width > 36
        if pool:
            height, width = -(-height // 2), -(-width // 2)
        stages.append(
            nn.Sequential(
                nn.Conv2d(channels, out, 3, padding=1, bias=False),
                # Pooling first leaves BatchNorm and ReLU a quarter of the work.
                nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
                nn.BatchNorm2d(out),
                nn.ReLU(inplace=True),
            )
        )
        channels = out
    body = Staged(
        *stages,
        nn.Flatten(),
        nn.Dropout(dropout),
        nn.Linear(channels * height * width, dim, bias=False),
        nn.BatchNorm1d(dim),
        nn.ReLU() if last_relu else nn.Identity(),
    )
    body.early_stages = 2
    return body
