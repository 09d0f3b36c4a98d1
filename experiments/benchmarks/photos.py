"""The CPU time of `decide` on photo files, beside one pass of the frozen backbone, on one thread."""

import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from runner import RESULTS_FOLDER, write_runs

from pyro_vbc import DataWarning, VBClassifier

RESULTS = RESULTS_FOLDER / "photos.json"


def main(
    data: Path, photos: int = 96, rounds: int = 3, encoder: str = "auto", results: Path = RESULTS
) -> None:
    """
    Args:
        data: A folder with a folder of JPEG files for each class.
        photos: So many are fitted, and as many others are decided.
        rounds: Interleaved runs of each job.
        encoder: A pretrained backbone.
        results: A JSON file for the medians.
    """
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", DataWarning)
    paths = np.random.default_rng(0).permutation(sorted(map(str, data.glob("*/*.jpg"))))
    train, new = paths[:photos].tolist(), paths[photos : 2 * photos].tolist()
    model = VBClassifier(encoder=encoder, freeze=encoder != "auto", device="cpu")
    model.fit(train, [Path(path).parent.name for path in train])
    network = model.module_.encoder
    # The backbone gets its images already decoded and normalised.
    images = network.preprocessing(model._rows(new).take(slice(None)))
    batches = images.split(network.chunk_rows(images.shape[1:], images.device))
    backbone = network.stem.get_submodule("backbone")
    jobs = {"backbone": lambda: [backbone(batch) for batch in batches], "decide": lambda: model.decide(new)}
    seconds = {name: list[float]() for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.process_time()
            with torch.no_grad():
                job()
            seconds[name].append(time.process_time() - start)
    medians = {name: round(statistics.median(times), 3) for name, times in seconds.items()}
    figures = medians | {"ratio": round(medians["decide"] / medians["backbone"], 3), "photos": len(new)}
    write_runs(results, figures)
    print(figures)
