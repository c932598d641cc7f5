"""The same model behind LitServe: `python -m timing.litserve_peer MODEL PORT BATCH WORKERS`."""

import sys
from pathlib import Path
from typing import Any

import litserve
import torch
from fastapi import Request

from coteach3d.core.inference.engine import Engine
from coteach3d.core.inference.pipeline import (
    postprocess_prediction,
    predict_clouds,
)
from coteach3d.core.inference.preparation import PreparedScan, prepare_scan
from coteach3d.core.io.scans.load import DEFAULT_SCAN_OPTIONS, read_scan
from coteach3d.core.model.serialization import load_model
from coteach3d.core.ops.devices import choose_device, configure_device
from coteach3d.core.settings import Settings


class DetectionApi(litserve.LitAPI):
    def setup(self, device: str) -> None:
        configure_device(torch.device(device))
        self.engine = Engine(
            load_model(Path(sys.argv[1]).read_bytes(), torch.device(device))
        ).warm_up()

    def decode_request(self, request: Request) -> PreparedScan:
        return prepare_scan(
            read_scan(request["file"].file.read(), "npy", ""),
            DEFAULT_SCAN_OPTIONS,
            self.engine.model.preprocessing,
        )

    def batch(self, inputs: list[PreparedScan]) -> list[PreparedScan]:
        return inputs

    def predict(self, x: PreparedScan | list[PreparedScan]) -> Any:
        prepared_scans = x if isinstance(x, list) else [x]
        predictions = predict_clouds(
            self.engine, [prepared_scan.cloud for prepared_scan in prepared_scans]
        )
        pairs = list(zip(prepared_scans, predictions, strict=True))
        return pairs if isinstance(x, list) else pairs[0]

    def encode_response(self, output: Any) -> dict[str, Any]:
        return postprocess_prediction(*output).model_dump(mode="json")


if __name__ == "__main__":
    api = DetectionApi(max_batch_size=int(sys.argv[3]), batch_timeout=0.002, api_path="/detect")
    server = litserve.LitServer(
        api,
        accelerator=choose_device(Settings().device).type,
        devices=1,
        workers_per_device=int(sys.argv[4]),
    )
    server.run(
        host="127.0.0.1", port=int(sys.argv[2]), log_level="warning", generate_client_file=False
    )
