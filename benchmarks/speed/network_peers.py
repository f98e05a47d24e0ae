"""What a competent user would write to score and explain tiles. Nothing of histoaudit is imported."""

import io
import json
import os
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.speed.tiling_peers import (
    PROGRESS_FILE,
    TILE_PX,
    _is_tissue,
    _not_glass,
    openslide_reader,
    torchstain_normaliser,
)

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCORES_FILE = "scores.npy"


def cores():
    return len(os.sched_getaffinity(0))


def eager_network(name, weights):
    import safetensors.torch
    import torchvision

    network = torchvision.models.get_model(name, num_classes=1).eval()
    network.load_state_dict(safetensors.torch.load_file(weights))
    return network


def as_inputs(tiles):
    import torch
    from torchvision.transforms.functional import normalize, to_tensor

    return torch.stack([normalize(to_tensor(tile), MEAN, STD) for tile in tiles])


def in_batches(tiles):
    """Of two 512 px tiles, or as many pixels. On a CPU larger ones are slower."""
    size = max(1, 2 * TILE_PX**2 // tiles.shape[1] ** 2)
    return [tiles[start : start + size] for start in range(0, len(tiles), size)]


def eager(name, weights, tiles):
    import torch

    network, batches = eager_network(name, weights), [as_inputs(each) for each in in_batches(np.load(tiles))]
    torch.set_num_threads(cores())
    return torch.inference_mode()(lambda: torch.cat([network(batch)[:, 0] for batch in batches]).numpy())


def onnx_runtime(name, weights, tiles):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    import torch

    batches, file = [as_inputs(each) for each in in_batches(np.load(tiles))], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        network, axes = eager_network(name, weights), {"tiles": [0]}
        torch.onnx.export(network, (batches[0],), file, dynamo=False, input_names=["tiles"], dynamic_axes=axes)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    return lambda: np.concatenate([session.run(None, {"tiles": batch.numpy()})[0][:, 0] for batch in batches])


def captum(name, weights, tiles):
    import torch
    from captum.attr import GuidedGradCam

    warnings.filterwarnings("ignore", "Setting backward hooks")
    network, batches = eager_network(name, weights), [as_inputs(each) for each in in_batches(np.load(tiles))]
    explainer = GuidedGradCam(network, getattr(network, "layer4", None) or network.conv5)
    torch.set_num_threads(cores())
    return lambda: np.concatenate(
        [explainer.attribute(batch.requires_grad_(), 0, interpolate_mode="bilinear").detach() for batch in batches]
    )


def slide_scorer(name, weights, path):
    """OpenSlide, torchstain and eager torch, with a thread for each core. The work gives each tile's x, y, score."""
    import torch

    network, normalise = eager_network(name, weights), torchstain_normaliser()

    def work(path=path, every_nth_row=1):
        factor, wanted = _not_glass(path)
        places = [(row, column) for row, column in np.argwhere(wanted).tolist() if row % every_nth_row == 0]
        read = openslide_reader(path, factor)()

        @torch.inference_mode()
        def score(place):
            row, column = place
            if not _is_tissue(pixels := read(column, row)):
                return None
            Image.fromarray(normalise(pixels)).save(file := io.BytesIO(), "jpeg", quality=90)  # as it was trained
            return column * TILE_PX * factor, row * TILE_PX * factor, network(as_inputs([Image.open(file)])).item()

        with ThreadPoolExecutor(cores()) as pool:
            return np.array(list(filter(None, pool.map(score, places))))

    return work


def warmed_slide_scorer(name, weights, path, small_path):
    (work := slide_scorer(name, weights, path))(small_path)
    return work


def score_slide(name, weights, path, every_nth_row, out):
    work, wanted = slide_scorer(name, weights, path), _not_glass(path)[1]
    started = time.perf_counter()
    np.save(Path(out, SCORES_FILE), work(path, int(every_nth_row)))
    progress = {"share": wanted[:: int(every_nth_row)].sum() / wanted.sum(), "seconds": time.perf_counter() - started}
    Path(out, PROGRESS_FILE).write_text(json.dumps(progress))
