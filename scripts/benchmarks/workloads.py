"""What the contenders read."""

import time
from typing import Any

import torch


class Cheap(torch.utils.data.Dataset):
    """Rows of a table in memory."""

    def __init__(self, rows: int = 100_000, width: int = 128, cpu_seconds: float = 0) -> None:
        self.x, self.y, self.cpu_seconds = torch.randn(rows, width), torch.randn(rows, width), cpu_seconds

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> Any:
        if self.cpu_seconds:
            end = time.thread_time() + self.cpu_seconds
            while time.thread_time() < end:
                pass
        return self.x[row], self.y[row]


class LargeLabels(Cheap):
    """8 MB of labels in a micro-batch of 4."""

    def __init__(self) -> None:
        super().__init__(1000)
        self.labels = torch.randn(16, 2**19)

    def __getitem__(self, row: int) -> Any:
        return self.x[row], self.labels[row % 16]


class Images(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.pixels = torch.randint(256, (64, 3, 224, 224), dtype=torch.uint8)

    def __len__(self) -> int:
        return 100_000

    def __getitem__(self, row: int) -> Any:
        return self.pixels[row % 64] / 255, row


class Numbers(torch.utils.data.Dataset):
    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, row: int) -> Any:
        return row, row
