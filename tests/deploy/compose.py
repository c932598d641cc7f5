"""A temporary copy of the Compose files, resolved with `docker-compose config`."""

import json
import os
import shutil

from deploy.programs import REPOSITORY, run_command

EXTERNAL_S3_FILE = "deploy/compose.external-s3.yml"


class Checkout:
    """The Compose files of a fresh clone, isolated from the developer's .env."""

    def __init__(self, directory):
        self.directory = directory
        self.env_file = directory / ".env"
        for file_name in (
            "docker-compose.yml",
            EXTERNAL_S3_FILE,
            ".env.example",
            "deploy/make-env",
        ):
            (directory / file_name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / file_name, directory / file_name)

    def generate_env_file(self):
        run_command(self.directory / "deploy" / "make-env")
        return self.read_env_file()

    def read_env_file(self):
        lines = self.env_file.read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if line and not line.startswith("#"))

    def resolve_services(self, *options, **variables):
        command = ["docker-compose", *options, "config", "--format=json"]
        variables |= {"PATH": os.environ["PATH"], "HOME": str(self.directory)}
        return json.loads(run_command(*command, cwd=self.directory, env=variables))["services"]
