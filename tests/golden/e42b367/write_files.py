"""Write `stored.tar.xz` and `openapi.json` beside this script, from simulated scans.

Run it with commit e42b367 installed. It imports that commit's modules, and is kept as the
record of how the files were made. Later releases add a directory; they never rewrite this one.
"""

import json
import subprocess
import tarfile
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import torch

from coteach3d.cli.local_service import THIS_INSTALL, local_service
from coteach3d.client import Client
from coteach3d.core.geometry.frames import Frame
from coteach3d.core.inference.catalogue import untrained_model
from coteach3d.core.inference.detection import detect
from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.model_file import dump_model, load_model
from coteach3d.core.inference.scene_file import dump_scenes
from coteach3d.core.inference.survey import load_scenes
from coteach3d.core.io.archives import write_files
from coteach3d.core.io.datasets import write_dataset
from coteach3d.core.io.scans import Scan, npy_bytes
from coteach3d.core.learning.recipe import Recipe
from coteach3d.core.learning.trainer import Trainer
from coteach3d.core.simulation.halls import hall_of
from coteach3d.core.simulation.photographs import photograph, photograph_files
from coteach3d.core.simulation.scanner import simulate
from coteach3d.core.starter.recipe import CLASSES

OUTPUT_DIRECTORY = Path(__file__).parent
BASE_CLASSES = ["bed", "table"]
MIN_SCORE = 0.05
QUANTISATION_STEP = 0.4  # of a weight matrix's standard deviation, so that it compresses
BRIEF_JOB = {"settings": {"batch_size": 2}, "promote": "always"}


def subsample(sample, point_count=2500):
    indices = np.random.default_rng(0).permutation(len(sample.scan.xyz))[:point_count]
    return replace(sample, scan=Scan(sample.scan.xyz[indices].round(3)))


def write_json(path, document):
    path.write_text(json.dumps(document, indent=1) + "\n")


def train(parent, class_names, step_count):
    samples = simulate(48, 1, [*CLASSES, *class_names], class_names)
    train_set, summary = load_scenes(samples, class_names, parent.preprocessing)
    recipe = Recipe(steps=step_count, batch_size=4, rehearsal_share=0)
    trainer = Trainer(parent, summary.classes, train_set, recipe)
    for _ in trainer.run():
        pass
    return trainer


def write_model(directory, detector_name, scan):
    base = train(untrained_model(detector_name, "small"), BASE_CLASSES, 250).model
    trainer = train(base, ["plant"], 100)
    for weight in trainer.model.detector.parameters():
        if weight.numel() > 1000:
            step = QUANTISATION_STEP * weight.std()
            weight.copy_((weight / step).round() * step)
    content = dump_model(trainer.model, trainer.recipe.model_dump(mode="json"), {})
    (directory / f"{detector_name}.safetensors").write_bytes(content)

    model = load_model(content, torch.device("cpu"))
    detections = detect(Engine(model), Scan(scan), min_score=MIN_SCORE)
    write_json(directory / f"{detector_name}.json", detections.model_dump(mode="json"))
    points = torch.empty(1, model.preprocessing.points, 3)
    model.prepare(Scan(scan), Frame()).sample_into(points[0].numpy())
    with torch.no_grad():
        proposals = model.detector.decode(model.detector(points))
    np.savez(
        directory / f"{detector_name}.npz",
        points=points,
        boxes=proposals.boxes.pack(),
        quality=proposals.quality,
        class_probability=proposals.class_probability,
    )


def write_tiled_check_set(directory):
    hall = hall_of(list(simulate(6, 3, CLASSES, BASE_CLASSES)))
    preprocessing = untrained_model("votenet", "small").preprocessing
    check_set, _ = load_scenes([hall], BASE_CLASSES, preprocessing, training=False)
    (scene,) = check_set.scenes
    assert scene.cloud.tiles
    (directory / "tiled.safetensors").write_bytes(dump_scenes(check_set, 64))
    np.savez(
        directory / "tiled.npz",
        boxes=scene.rows,
        labels=scene.labels,
        tile_origins=[tile.origin - scene.cloud.origin for tile in scene.cloud.tiles],
        first_points=[tile.points[0] for tile in scene.cloud.tiles],
    )


def fill_registry(client, directory, scratch):
    def write_simulated(name, count, seed, subjects):
        samples = simulate(count, seed, [*CLASSES, "plant"], subjects)
        return write_dataset(scratch / name, map(subsample, samples))

    plants = write_simulated("plants.zip", 8, 4, ["plant"])
    validation = write_simulated("validation.zip", 3, 5, ["plant", "bed"])
    photographs = [photograph("piano", CLASSES, 0, index) for index in range(8)]
    photographs = [replace(item, labelled=subsample(item.labelled)) for item in photographs]
    pianos = write_files(scratch / "pianos.zip", photograph_files(photographs))

    client.learn(plants, ["plant"], steps=60, validation=validation, **BRIEF_JOB).wait()
    client.rollback(reason="a rollback, for the history")
    client.activate(2, reason="an activation, for the history")
    weak_job = client.learn(pianos, ["piano"], steps=20, supervision="2d", **BRIEF_JOB).wait()
    client.evaluate(validation, version=3).wait()
    client.retire(["sofa"], promote="never").wait()
    client.delete_version(4)
    client.import_version(directory / "models" / "votenet.safetensors")
    client.cancel(client.learn(plants, ["plant"], parent=1, steps=10**6, **BRIEF_JOB).id)
    labels = httpx.get(f"{client.url}/jobs/{weak_job.id}/labels", trust_env=False)
    (directory / "generated-labels.zip").write_bytes(labels.raise_for_status().content)

    unfinished = client.learn(plants, ["plant"], parent=1, steps=60, **BRIEF_JOB)
    while not any((directory / "data" / "objects" / "checkpoints").glob("*.pt")) or (
        client.job(unfinished.id).step < 5
    ):
        time.sleep(0.05)


def record_responses(url, directory, scan):
    with httpx.Client(base_url=url, trust_env=False, timeout=600) as http:
        job_paths = [f"/jobs/{job['id']}" for job in http.get("/jobs").json()["jobs"]]
        paths = ["/models", "/history", "/datasets", *job_paths]
        write_json(directory / "responses.json", {path: http.get(path).json() for path in paths})
        detections = {
            version: http.post(
                "/detect",
                params={"format": "npy", "version": version, "min_score": MIN_SCORE},
                content=npy_bytes(scan),
            ).json()
            for version in (1, 2, 3, 5)
        }
        write_json(directory / "detections.json", detections)
        write_json(OUTPUT_DIRECTORY / "openapi.json", http.get("/openapi.json").json())


def write_stored_files(directory, scratch):
    scan = subsample(next(simulate(1, 6, [*CLASSES, "plant"], ["bed"])), 12_000).scan.xyz
    np.save(directory / "scan.npy", scan)
    for name in ("models", "check_sets"):
        (directory / name).mkdir()
    for detector_name in ("votenet", "3detr", "3detr-m", "cagroup3d"):
        write_model(directory / "models", detector_name, scan)
    write_tiled_check_set(directory / "check_sets")

    with local_service(directory, {"COTEACH3D_CHECKPOINT_SECONDS": "2"}) as service:
        fill_registry(Client(service.url, progress=False), directory, scratch)
    without_worker = ("sh", "-c", 'exec "$@" --no-worker', "sh", *THIS_INSTALL)
    with local_service(directory, {"COTEACH3D_KERNELS": "plain"}, without_worker) as service:
        record_responses(service.url, directory, scan)
        backup = [*THIS_INSTALL, "backup", "backup", "--data-dir", "data"]
        subprocess.run(backup, cwd=directory, check=True)
    (directory / "service.log").unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as stored, tempfile.TemporaryDirectory() as scratch:
        write_stored_files(Path(stored), Path(scratch))
        # Preset 9 has a 64 MiB window, in which the backup's copies of the files cost nothing.
        with tarfile.open(OUTPUT_DIRECTORY / "stored.tar.xz", "w:xz", preset=9) as archive:
            for path in sorted(Path(stored).iterdir()):
                archive.add(path, path.name)
