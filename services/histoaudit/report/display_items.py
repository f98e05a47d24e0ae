"""A numbered table or figure of the paper profile: what the page shows, and its three files."""

import base64
from dataclasses import dataclass

import pandas as pd

from histoaudit.study.spreadsheets import to_csv

NETWORKS = {"resnet18": "ResNet-18", "resnet34": "ResNet-34", "resnet50": "ResNet-50", "shufflenet_v2": "ShuffleNet"}


def network_name(model: str) -> str:
    return NETWORKS.get(model, model)


@dataclass(frozen=True)
class Drawn:
    svg: bytes
    png: bytes

    @property
    def data_uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


@dataclass(frozen=True)
class DisplayItem:
    stem: str
    task: str  # empty if it is about all
    title: str
    caption: str
    data: pd.DataFrame  # unrounded, one value a cell
    drawn: Drawn
    cells: pd.DataFrame | None = None  # a table as it is printed

    def files(self) -> dict[str, bytes]:
        return {
            f"{self.stem}.csv": to_csv(self.data),
            f"{self.stem}.svg": self.drawn.svg,
            f"{self.stem}.png": self.drawn.png,
        }
