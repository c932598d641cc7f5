"""Real PostgreSQL, Redis and S3 servers on loopback. `tests/install-servers` fetches them."""

import json
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest
import redis
import urllib3
from minio import Minio

from coteach3d.cli.local_service import find_free_port
from support.service import wait_until

SERVER_BIN_DIRECTORY = Path(__file__).parents[2] / ".tools/servers/bin"


def find_executable(program_name):
    path = shutil.which(
        program_name, path=f"{SERVER_BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}"
    )
    if not path:
        pytest.skip(
            f"{program_name} is not installed: put it on PATH, or install micromamba and run make"
        )
    return path


class Server:
    """A server process as a context manager. `stop` keeps its data and port for a restart."""

    STOP_SIGNAL = signal.SIGTERM

    def __init__(self, parent_directory=None):
        self.directory = Path(
            tempfile.mkdtemp(prefix=f"{type(self).__name__}-", dir=parent_directory)
        )
        self.port = find_free_port()
        self.password = secrets.token_hex(12)
        self.process = None
        self.popen_options = {}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        log_path = self.directory / "log"
        with log_path.open("ab") as log_file:
            self.process = psutil.Popen(
                self.build_command(),
                stdout=log_file,
                stderr=log_file,
                cwd=self.directory,
                **self.popen_options,
            )

        def is_ready():
            assert self.process.poll() is None, log_path.read_text()[-2000:]
            with suppress(Exception):
                self.check_ready()
                return True

        wait_until(is_ready)

    def signal_process_tree(self, signal_number):
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def stop(self):
        if self.process and self.process.poll() is None:
            self.signal_process_tree(signal.SIGCONT)
            self.process.send_signal(self.STOP_SIGNAL)
            self.process.wait()


class Postgres(Server):
    STOP_SIGNAL = signal.SIGQUIT  # immediate shutdown without a checkpoint, as in a crash

    def __init__(self):
        initdb_path = find_executable("initdb")
        super().__init__()
        (self.directory / "password").write_text(self.password)
        self._setpriv_prefix = []
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root. CAP_DAC_OVERRIDE lets `nobody` execute binaries
            # under root's home directory.
            nobody_user = pwd.getpwnam("nobody")
            capability = "+dac_override"
            os.chown(self.directory, nobody_user.pw_uid, nobody_user.pw_gid)
            self._setpriv_prefix = [
                "setpriv",
                f"--reuid={nobody_user.pw_uid}",
                f"--regid={nobody_user.pw_gid}",
            ]
            self._setpriv_prefix += [
                "--clear-groups",
                f"--inh-caps={capability}",
                f"--ambient-caps={capability}",
            ]
        options = ["-D", "data", "-U", "tests", "-A", "scram-sha-256", "--pwfile=password"]
        subprocess.run(
            [
                *self._setpriv_prefix,
                initdb_path,
                *options,
                "-E",
                "UTF8",
                "--no-sync",
                "--no-locale",
            ],
            cwd=self.directory,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def build_command(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        return [*self._setpriv_prefix, find_executable("postgres"), *options]

    def get_url(self, database):
        return f"postgresql://tests:{self.password}@127.0.0.1:{self.port}/{database}"

    def check_ready(self):
        psycopg.connect(self.get_url("postgres")).close()

    def make_isolated_settings(self):
        """Create an empty database and return the settings that select it."""
        database_name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.get_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {database_name}")
        return {"database_url": self.get_url(database_name)}


class Redis(Server):
    STOP_SIGNAL = signal.SIGKILL

    def build_command(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return [find_executable("redis-server"), *options, "--requirepass", self.password]

    @property
    def url(self):
        return f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    @property
    def client(self):
        return redis.Redis.from_url(self.url)

    def check_ready(self):
        self.client.ping()

    def make_isolated_settings(self):
        self.client.flushall()
        return {"broker_url": self.url}


class S3Server(Server):
    @property
    def client(self):
        return Minio(
            endpoint=f"127.0.0.1:{self.port}",
            access_key="tests",
            secret_key=self.password,
            secure=False,
            region="us-east-1",
            http_client=urllib3.PoolManager(timeout=30, retries=False),
        )

    def check_ready(self):
        if not self.client.bucket_exists(bucket_name="probe"):
            self.client.make_bucket(bucket_name="probe")

    def make_isolated_settings(self):
        """Return the settings that select a bucket that does not exist yet."""
        return {
            "s3_endpoint": f"http://127.0.0.1:{self.port}",
            "s3_access_key": "tests",
            "s3_secret_key": self.password,
            "s3_bucket": f"test-{secrets.token_hex(6)}",
        }


class MinioServer(S3Server):
    STOP_SIGNAL = signal.SIGKILL

    def build_command(self):
        variables = {
            "ROOT_USER": "tests",
            "ROOT_PASSWORD": self.password,
            "BROWSER": "off",
            "UPDATE": "off",
        }
        self.popen_options = {
            "env": os.environ | {f"MINIO_{name}": value for name, value in variables.items()}
        }
        options = ["--quiet", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs"]
        return [find_executable("minio"), "server", *options, str(self.directory / "data")]


class RegionalMinioServer(MinioServer):
    """MinIO that accepts only signatures for REGION, and has a KMS key named KMS_KEY_ID."""

    REGION = "eu-west-1"
    KMS_KEY_ID = "tests"

    @property
    def client(self):
        endpoint = f"127.0.0.1:{self.port}"
        keys = {"access_key": "tests", "secret_key": self.password}
        return Minio(endpoint=endpoint, secure=False, region=self.REGION, **keys)

    def build_command(self):
        command = super().build_command()
        self.popen_options["env"] |= {
            "MINIO_SITE_REGION": self.REGION,
            "MINIO_KMS_SECRET_KEY": f"{self.KMS_KEY_ID}:{b64encode(bytes(32)).decode()}",
        }
        return command


class Seaweed(S3Server):
    STOP_SIGNAL = signal.SIGKILL

    def __init__(self):
        super().__init__()
        credentials = [{"accessKey": "tests", "secretKey": self.password}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        components = ("master", "volume", "filer")
        self._port_options = [
            f"-{component}.port{suffix}={find_free_port()}"
            for component in components
            for suffix in ("", ".grpc")
        ]
        self._port_options += [
            f"-s3.port={self.port}",
            f"-s3.port.grpc={find_free_port()}",
            "-s3.port.iceberg=0",
        ]

    def build_command(self):
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=.", "-master.telemetry=false"]
        size_options = ["-volume.max=1000", "-master.volumeSizeLimitMB=64"]
        return [
            find_executable("weed"),
            "server",
            *options,
            *size_options,
            *self._port_options,
            "-s3",
            "-s3.config=s3.json",
        ]

    def check_ready(self):
        """Also upload an object: SeaweedFS accepts requests before its volumes are writable."""
        super().check_ready()
        self.client.fput_object(
            bucket_name="probe", object_name="probe", file_path=str(self.directory / "s3.json")
        )


def to_environment_variables(settings):
    return {
        f"COTEACH3D_{setting_name.upper()}": str(value) for setting_name, value in settings.items()
    }
