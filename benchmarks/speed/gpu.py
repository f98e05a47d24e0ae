"""Training, scoring and Guided Grad-CAM from stored tiles on a GPU, beside the plain recipe.

The plain recipe is fp32 eager torch at its defaults, fed by Pillow in a DataLoader, with captum's method by hooks.
This needs only torch, torchvision, numpy, numba and pyarrow.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from histoaudit.attribution.explaining import explaining_pass
from histoaudit.attribution.guided_gradcam import GuidedGradCam, to_bytes, to_saliency
from histoaudit.inference.copies import Runner, as_stored
from histoaudit.models.device import on_device
from histoaudit.models.feeding import decoded_on_host, prefetched
from histoaudit.models.networks import IMAGENET_MEAN, IMAGENET_STD, Scorer, new_network
from histoaudit.models.passes import batch_size, in_batches
from histoaudit.training.steps import Learner, quickest_load

TISSUE = Path(__file__).parents[3] / "shared" / "data" / "breast" / "images"
TARGET, LEARNING_RATE, TRAINING_BATCH = 2, 1e-3, 64
DISTINCT_TILES = 256
POSITIVE_TINT = (0.9, 1.0, 1.0)
MAX_SCORE_GAP_IN_SD, MAX_MAP_GAP = 0.1, 0.1  # twice our own tolerances, since the peer's convolutions are in TF32


def pictures(folder: Path | None, count: int, size_px: int) -> list[np.ndarray]:
    """Of tissue or, with no folder, of blotches. Every second one is tinted, so there is something to learn."""
    rng, files = np.random.default_rng(0), sorted(folder.iterdir()) if folder else []
    made = []
    for number in range(count):
        if files:
            field = np.asarray(Image.open(files[number % len(files)]).convert("RGB"))
            field = np.pad(field, [(0, size_px), (0, size_px), (0, 0)], "symmetric")
            pixels = np.roll(field, -rng.integers(0, 100, 2), (0, 1))[:size_px, :size_px]
        else:
            shares = Image.fromarray(rng.integers(0, 256, (size_px // 4,) * 2, np.uint8)).resize((size_px, size_px))
            pixels = (235, 160, 200) - np.asarray(shares)[..., None] / 255 * (165, 120, 70)
        made.append((pixels * (POSITIVE_TINT if number % 2 else 1)).astype(np.uint8))
    return made


def encode(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "jpeg", quality=90, subsampling="4:2:0")
    return file.getvalue()


def decode(data: bytes) -> np.ndarray:
    """The same libjpeg-turbo as the product's decoder, which a bare GPU host lacks."""
    return np.asarray(Image.open(io.BytesIO(data)))


class StoredTiles:
    def __init__(self, path: Path) -> None:
        self._images = pq.read_table(path, memory_map=True)["image"]
        self.labels = np.arange(len(self._images)) % 2 == 1

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, row: int) -> bytes:
        return self._images[row].as_py()


class PillowTiles(torch.utils.data.Dataset):
    def __init__(self, tiles: StoredTiles, flips: bool) -> None:
        steps = [v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()] if flips else []
        steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
        self._tiles, self._transform = tiles, v2.Compose(steps)

    def __len__(self) -> int:
        return len(self._tiles)

    def __getitem__(self, row: int) -> tuple[torch.Tensor, np.float32]:
        return self._transform(Image.open(io.BytesIO(self._tiles[row]))), np.float32(self._tiles.labels[row])


def guided_grad_cam_by_hooks(network: nn.Module, layer: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    """As captum does it: one pass for Grad-CAM, and another for guided backpropagation."""
    seen = []
    with layer.register_forward_hook(lambda _, given, output: seen.append(output)):
        (gradient,) = torch.autograd.grad(network(inputs).sum(), seen)
    cam = (gradient.mean((2, 3), keepdim=True) * seen[0].detach()).sum(1, keepdim=True).relu()

    def guide(module: nn.Module, given: object, output: torch.Tensor) -> None:
        if isinstance(module, nn.ReLU):
            output.register_hook(torch.relu)

    with nn.modules.module.register_module_forward_hook(guide):
        (guided,) = torch.autograd.grad(network(inputs := inputs.clone().requires_grad_()).sum(), inputs)
    return guided * nn.functional.interpolate(cam, inputs.shape[2:], mode="bilinear")


class Contest:
    """Each method returns the work of one side. Both score and explain the network that our side trained."""

    def __init__(self, architecture: str, tiles: StoredTiles, size_px: int, device: torch.device, threads: int) -> None:
        self._tiles, self._size_px, self._device, self._threads = tiles, size_px, device, threads
        self._ours, self._theirs = (
            new_network(architecture, None, torch.Generator().manual_seed(0)).to(device) for _ in range(2)
        )
        self._first_inputs = torch.stack([PillowTiles(tiles, False)[row][0] for row in range(min(64, len(tiles)))]).to(
            device
        )
        self.way = ""

    def _loader(self, size: int, flips: bool = False) -> DataLoader:
        pinned, tiles = self._device.type == "cuda", PillowTiles(self._tiles, flips)
        return DataLoader(tiles, size, num_workers=self._threads, pin_memory=pinned, persistent_workers=True)

    def _as_a_service(self, job: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
        return lambda: on_device(str(self._device), self._threads, lambda _: job())

    def training(self) -> tuple[Callable[[], np.ndarray], Callable[[], np.ndarray]]:
        """Each gives its mean logit of each class afterwards."""
        tiles, device, rng = self._tiles, self._device, np.random.default_rng(0)
        learner, batches = Learner(self._ours, LEARNING_RATE, device), in_batches(range(len(tiles)), TRAINING_BATCH)
        optimiser, loader = (
            torch.optim.Adam(self._theirs.parameters(), LEARNING_RATE),
            self._loader(TRAINING_BATCH, True),
        )
        self.way = "bf16" if learner.mixed_precision else "fp32"

        @torch.no_grad()
        def logits_by_class(network: nn.Module) -> np.ndarray:
            return network(self._first_inputs).view(-1, 2).mean(0).cpu().numpy()

        def ours() -> np.ndarray:
            load = quickest_load(tiles, decode, device)
            for rows, pixels in zip(batches, prefetched(load, batches, device, self._threads), strict=True):
                learner.step(pixels, tiles.labels[list(rows)], rng.random((len(rows), 2)) < 0.5)
            return logits_by_class(self._ours)

        def theirs() -> np.ndarray:
            for inputs, labels in loader:
                optimiser.zero_grad()
                logits = self._theirs(inputs.to(device, non_blocking=True))[:, 0]
                nn.functional.binary_cross_entropy_with_logits(logits, labels.to(device, non_blocking=True)).backward()
                optimiser.step()
            return logits_by_class(self._theirs)

        return self._as_a_service(ours), theirs

    def scoring(self) -> tuple[Callable[[], np.ndarray], Callable[[], np.ndarray]]:
        scorer, loader = self._trained()
        runner = Runner(scorer.score, self._device, self._size_px, is_thread_safe=True, gives_logits=True)

        def ours() -> np.ndarray:
            chosen = runner.chosen_pass(as_stored("score", self._tiles, decode), len(self._tiles))
            self.way = chosen.name
            return np.concatenate(list(chosen.over(range(len(self._tiles)))))

        @torch.inference_mode()
        def theirs() -> np.ndarray:
            logits = [self._theirs(inputs.to(self._device, non_blocking=True))[:, 0] for inputs, _ in loader]
            return torch.cat(logits).cpu().numpy()

        return self._as_a_service(ours), theirs

    def explaining(self) -> tuple[Callable[[], np.ndarray], Callable[[], np.ndarray]]:
        """Each gives the maps of its first batch."""
        (scorer, loader), tiles, device = self._trained(), self._tiles, self._device
        layer = getattr(self._theirs, "layer4", None) or self._theirs.conv5

        def ours() -> np.ndarray:
            load = decoded_on_host(tiles, decode, device)
            chosen = explaining_pass(GuidedGradCam(scorer), load, len(tiles), self._size_px, True, device)
            self.way = chosen.name
            return [maps[:8].copy() for maps, _ in chosen.over(range(len(tiles)))][0]  # noqa: RUF015

        def maps_of(inputs: torch.Tensor) -> np.ndarray:
            signed = guided_grad_cam_by_hooks(self._theirs, layer, inputs.to(device, non_blocking=True))
            return to_bytes(to_saliency(signed)).cpu().numpy()[:8].copy()

        return self._as_a_service(ours), lambda: [maps_of(inputs) for inputs, _ in loader][0]  # noqa: RUF015

    def _trained(self) -> tuple[Scorer, DataLoader]:
        torch.optim.swa_utils.update_bn([self._first_inputs], self._ours)  # a short training leaves them unsettled
        self._theirs.eval().load_state_dict(self._ours.state_dict())
        return Scorer(self._ours, self._device), self._loader(batch_size(self._size_px, self._device, True))


def both_learned(ours: np.ndarray, theirs: np.ndarray) -> str:
    gaps = [positive - negative for negative, positive in (ours, theirs)]
    assert min(gaps) > 0, gaps
    return "The classes lie {:.2g} and {:.2g} logits apart".format(*gaps)


def same_scores(ours: np.ndarray, theirs: np.ndarray) -> str:
    gap = np.abs(ours - theirs).max()
    assert gap <= MAX_SCORE_GAP_IN_SD * theirs.std(), (gap, theirs.std())
    return f"Within {gap:.1g} logits; their SD is {theirs.std():.2g}"


def same_maps(ours: np.ndarray, theirs: np.ndarray) -> str:
    error, size = (np.linalg.norm(each) for each in (ours.astype(float) - theirs, theirs.astype(float)))
    assert error < MAX_MAP_GAP * size, (error, size)
    return f"Relative L2 {error / size:.1g}"


def timed(work: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """Each work ends by copying its output to the host, which waits for the GPU."""
    started = time.perf_counter()
    output = work()
    return time.perf_counter() - started, output


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--images", type=Path, default=TISSUE if TISSUE.exists() else None, help="Fields of tissue")
    parser.add_argument("--networks", nargs="+", default=["resnet18", "shufflenet_v2"])
    parser.add_argument("--tiles", type=int, default=4096)
    parser.add_argument("--size-px", type=int, default=512)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=3, help="After one that warms up")
    options = parser.parse_args(arguments)
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. To try this without one: --device cpu --tiles 64 --size-px 64")
    print(
        f"{torch.cuda.get_device_name(device) if device.type == 'cuda' else 'CPU'}, torch {torch.__version__}, "
        f"{options.threads} threads, {options.tiles} tiles of {options.size_px} px from {options.images or 'blotches'}"
    )
    print("\n| Stage | Network | Our way | Tiles/s | Plain recipe | Times faster | Target | Equal output |")
    print("|---" * 8 + "|")
    images = [encode(each) for each in pictures(options.images, min(options.tiles, DISTINCT_TILES), options.size_px)]
    with tempfile.TemporaryDirectory() as folder:
        table = pa.table({"image": [images[row % len(images)] for row in range(options.tiles)]})
        pq.write_table(table, path := Path(folder, "tiles.parquet"), compression="none", use_dictionary=False)
        for network in options.networks:
            contest = Contest(network, StoredTiles(path), options.size_px, device, options.threads)
            for stage, sides, agree in (
                ("Training", contest.training, both_learned),
                ("Scoring", contest.scoring, same_scores),
                ("Guided Grad-CAM", contest.explaining, same_maps),
            ):
                works = sides()
                turns = [[timed(work) for work in works] for _ in range(1 + options.turns)][1:]
                ours, theirs = (options.tiles / statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
                target = f"{TARGET}, **missed**" if ours < TARGET * theirs else str(TARGET)
                cells = (stage, network, contest.way, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", target)
                print(f"| {' | '.join(cells)} | {agree(*(output for _, output in turns[-1]))} |", flush=True)


if __name__ == "__main__":
    main()
