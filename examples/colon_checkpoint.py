"""Makes what a lab would have: a checkpoint, its training patients, other slides, and its own scores of a few.

It fits the last layer of an ImageNet ResNet-18 to half of the patients of EBHI-Seg (Shi et al., 2023), and uses
nothing of histoaudit. Usage: python examples/colon_checkpoint.py FOLDER
"""

import sys
from pathlib import Path

import pandas as pd
import safetensors.torch
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from torchvision.transforms import functional

COLON = Path(__file__).absolute().parents[2] / "shared" / "data" / "colon"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def inputs_of(paths: pd.Series) -> torch.Tensor:
    """Fields of 224 px at 2 µm per pixel, halved."""
    images = [functional.to_tensor(Image.open(path).convert("RGB").reduce(2)) for path in paths]
    return functional.normalize(torch.stack(images), MEAN, STD)


def fitted(training: pd.DataFrame) -> torch.nn.Module:
    network = torchvision.models.resnet18().eval()
    network.load_state_dict(safetensors.torch.load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    network.fc = torch.nn.Identity()
    with torch.no_grad():
        features = network(inputs_of(training["slide"]))
    labels = torch.tensor((training["tissue"] == "tumour").to_numpy()).long()
    network.fc = torch.nn.Linear(features.shape[1], 2)
    optimiser = torch.optim.Adam(network.fc.parameters(), 0.003, weight_decay=0.03)
    for _ in range(300):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network.fc(features), labels).backward()
        optimiser.step()
    return network


def main(folder: Path) -> None:
    torch.manual_seed(0)
    slides = pd.read_csv(COLON / "slides.csv").drop_duplicates("patient").sample(frac=1, random_state=0)
    slides["year"] = slides["patient"].str.extract(r"(\d\d)", expand=False)
    for column in ("slide", "gland_mask"):
        slides[column] = [COLON / name for name in slides[column]]
    training, tested = slides[::2], slides[1::2]
    network = fitted(training)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": 300, "state_dict": network.state_dict()}, folder / "last.ckpt")
    training[["patient"]].to_csv(folder / "training_patients.csv", index=False)
    tested.to_csv(folder / "slides.csv", index=False)
    with torch.no_grad():
        scores = network(inputs_of(tested["slide"][:10])).softmax(dim=1)[:, 1]
    tested[["slide"]][:10].assign(score=scores.numpy()).to_csv(folder / "my_scores.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
