"""API replicas and Celery workers, each a real process with a separate scratch directory."""

import io
import json
import os
import secrets
import subprocess
from contextlib import ExitStack, closing, suppress

import httpx
import psutil

from coteach3d.cli.local_service import CLI_COMMAND, find_free_port
from support.http_client import Client
from support.servers import to_environment_variables
from support.service import wait_until


class Cluster(ExitStack):
    def __init__(self, directory, postgres, redis, s3, **overrides):
        super().__init__()
        self.directory = directory
        self.postgres = postgres
        self.redis = redis
        self.s3 = s3
        self.admin_key = secrets.token_hex(16)
        self.detect_key = secrets.token_hex(16)
        base_settings = {
            "admin_keys": self.admin_key,
            "detect_keys": self.detect_key,
            "device": "cpu",
        }
        self.settings = (
            postgres.make_isolated_settings()
            | redis.make_isolated_settings()
            | s3.make_isolated_settings()
            | base_settings
            | overrides
        )
        self.bucket = self.settings["s3_bucket"]
        self.replicas = []
        self.workers = []
        self._process_count = 0

    def start_process(self, *arguments, **overrides):
        """Run `coteach3d` with `arguments` and setting `overrides` until the cluster is closed."""
        self._process_count += 1
        process_directory = self.directory / f"{self._process_count}-{arguments[0]}"
        process_directory.mkdir(parents=True)
        environment = to_environment_variables(
            self.settings | {"data_dir": process_directory / "scratch"} | overrides
        )
        with (process_directory / "log").open("wb") as log_file:
            process = psutil.Popen(
                [*CLI_COMMAND, *map(str, arguments)],
                env=os.environ | environment | {"OMP_NUM_THREADS": "1"},
                stdout=log_file,
                stderr=subprocess.STDOUT,
            )
        self.callback(_stop_process, process)
        return process

    def add_replicas(self, replica_count, **overrides):
        ports = [find_free_port() for _ in range(replica_count)]
        processes = [
            self.start_process("serve", "--no-worker", "--port", port, **overrides)
            for port in ports
        ]
        for port, process in zip(ports, processes, strict=True):
            client = Client(f"http://127.0.0.1:{port}", self.admin_key)
            client.process = process
            self.enter_context(closing(client.http))
            self.replicas.append(client)
            wait_until(lambda client=client: self._is_healthy(client))
        return self.replicas[-replica_count:]

    def _is_healthy(self, replica):
        assert replica.process.poll() is None, self.read_log_text()[-3000:]
        with suppress(httpx.TransportError):
            return replica.http.get("/healthz").is_success

    def add_worker(self, **overrides):
        self.workers.append(self.start_process("worker", **overrides))
        return self.workers[-1]

    def stop_workers(self):
        while self.workers:
            _stop_process(self.workers.pop())

    def put_object(self, object_key, content, bucket=None):
        content_bytes = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.s3.client.put_object(
            bucket_name=bucket or self.bucket,
            object_name=object_key,
            data=io.BytesIO(content_bytes),
            length=len(content_bytes),
        )

    def list_object_keys(self, prefix):
        objects = self.s3.client.list_objects(
            bucket_name=self.bucket, prefix=prefix, recursive=True
        )
        return [stored_object.object_name for stored_object in objects]

    def read_log_text(self):
        return "".join(path.read_text() for path in sorted(self.directory.glob("*/log")))

    def read_log_records(self):
        """Return the log records of all processes, sorted by time. Every line must be JSON."""
        records = map(json.loads, self.read_log_text().rpartition("\n")[0].splitlines())
        return sorted(records, key=lambda record: record["time"])


def _stop_process(process):
    if process.poll() is None:
        process.resume()
        process.terminate()
        try:
            process.wait(60)
        except psutil.TimeoutExpired:
            process.kill()
            raise
