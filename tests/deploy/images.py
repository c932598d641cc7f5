"""Build and run the container image with buildah, which needs root but no engine or registry."""

import ast
import fcntl
import json
import shutil
import subprocess
import sys
import sysconfig
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
from deploy.programs import REPOSITORY, CommandError, run_command

from support.service import wait_until

CACHE_DIRECTORY = REPOSITORY / ".tools" / "deploy" / "image"
BUILDAH = ("buildah", "--root", CACHE_DIRECTORY / "storage", "--runroot", CACHE_DIRECTORY / "run")
NICE = ("nice", "-n", "19")
BASE_IMAGE = f"localhost/python-base:{sysconfig.get_python_version()}"


def build_base_image():
    """Build a substitute for the official Python image, without a registry.

    It is Debian from this host's mirror, with this host's certificate authorities, and with the
    running interpreter's installation in /usr/local.
    """
    assert sys.base_prefix != "/usr", "the image tests need a Python from uv, pyenv or conda"
    if run_command(*BUILDAH, "images", "--quiet", "--filter", f"reference={BASE_IMAGE}"):
        return
    mirror_url = run_command(
        "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"
    ).split()[0]
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        root_directory = Path(directory, "root")
        run_command(
            *NICE, "debootstrap", "--variant=minbase", "bookworm", root_directory, mirror_url
        )
        for package_path in root_directory.glob("var/cache/apt/archives/*.deb"):
            package_path.unlink()
        shutil.rmtree(root_directory / "usr/local")
        shutil.copytree(sys.base_prefix, root_directory / "usr/local", symlinks=True)
        # As in the official image. A conda prefix is group-writable, and venv copies its modes.
        run_command("chmod", "-R", "go-w", root_directory / "usr/local")
        certificate_directory = "usr/local/share/ca-certificates"
        shutil.copytree(
            Path("/", certificate_directory),
            root_directory / certificate_directory,
            dirs_exist_ok=True,
        )
        container_name = run_command(*BUILDAH, "from", "scratch").strip()
        run_command(*BUILDAH, "copy", container_name, root_directory, "/")
        run_command(*BUILDAH, "commit", "--rm", container_name, BASE_IMAGE)


def get_package_index_options():
    """Return build options that select the same package sources as the host's pip."""
    lines = run_command(sys.executable, "-m", "pip", "config", "list").splitlines()
    pairs = (line.split("=", 1) for line in lines)
    pip_config = {
        config_key.rpartition(".")[2]: ast.literal_eval(value) for config_key, value in pairs
    }
    options = [f"--build-arg=PIP_INDEX_URL={pip_config.get('index-url', '')}"]
    if wheel_directory := pip_config.get("find-links"):
        options += [
            f"--volume={wheel_directory}:{wheel_directory}:ro",
            f"--build-arg=PIP_FIND_LINKS={wheel_directory}",
        ]
        if any(Path(wheel_directory).glob("torch-*+cpu-*.whl")):
            options.append("--build-arg=TORCH_BACKEND=")
    return options


def build_image(image_name):
    """Build `image_name` under a file lock, so that parallel tests reuse cached layers."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        return _build_image_unlocked(image_name)


def _build_image_unlocked(image_name):
    build_base_image()
    options = [
        "--layers",
        "--force-rm",
        "--isolation=chroot",
        "--pull-never",
        f"--build-arg=BASE={BASE_IMAGE}",
    ]
    build_arguments = ["--file", "deploy/docker/Dockerfile", "--tag", image_name, "."]
    run_command(
        *NICE,
        *BUILDAH,
        "build",
        *options,
        *get_package_index_options(),
        *build_arguments,
        cwd=REPOSITORY,
    )
    return Image(image_name)


def create_empty_volumes(directory, paths):
    """Map each of `paths` to a new world-writable directory, like Kubernetes' emptyDir."""
    volumes = {path: directory / path.strip("/").replace("/", "-") for path in paths}
    for source in volumes.values():
        source.mkdir(parents=True)
        source.chmod(0o777)
    return volumes


def is_url_ok(url, **options):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, **options).is_success
    return False


class Image:
    def __init__(self, name):
        self.name = name
        metadata = json.loads(run_command(*BUILDAH, "inspect", "--type=image", name))
        self.config = metadata["OCIv1"]["config"]

    @contextmanager
    def create_container(self, directory, environment=None, volumes=None, user=None):
        """Yield a container on the host network. `volumes` maps its paths to host directories."""
        container_name = run_command(*BUILDAH, "from", "--pull-never", self.name).strip()
        directory.mkdir(parents=True)
        # Given a mount at the path of an image's VOLUME, buildah picks either, at random.
        for path in set(self.config["Volumes"]) & set(volumes or ()):
            run_command(*BUILDAH, "config", f"--volume={path}-", container_name)
        options = [
            f"--env={variable_name}={value}" for variable_name, value in (environment or {}).items()
        ]
        options += [f"--volume={source}:{path}" for path, source in (volumes or {}).items()]
        options += [f"--user={user or self.config['User']}", "--isolation=chroot", "--cap-drop=ALL"]
        container = Container(
            self, [*BUILDAH, "run", *options, container_name, "--"], directory / "output"
        )
        try:
            yield container
        finally:
            container.kill()
            run_command(*BUILDAH, "rm", container_name)


class Container:
    def __init__(self, image, command_prefix, log_path):
        self.image = image
        self.command_prefix = command_prefix
        self.log_path = log_path
        self.process = None

    def execute_command(self, *command):
        return run_command(*self.command_prefix, *command, stdin=subprocess.DEVNULL)

    def is_command_successful(self, *command):
        with suppress(CommandError):
            self.execute_command(*command)
            return True
        return False

    def start(self, arguments=None):
        config = self.image.config
        command = [*self.command_prefix, *config["Entrypoint"], *(arguments or config["Cmd"])]
        with self.log_path.open("wb") as log_file:
            self.process = psutil.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
            )

    def wait_until(self, condition, *arguments):
        def check_condition():
            assert self.process.poll() is None, self.log_path.read_text()
            return condition(*arguments)

        wait_until(check_condition)

    def get_entrypoint_process(self):
        """Return the process that a container engine would run as PID 1."""
        program = self.image.config["Entrypoint"][0]
        return next(
            process
            for process in self.process.children(recursive=True)
            if process.name() == program
        )

    def stop(self, grace_seconds):
        self.get_entrypoint_process().terminate()
        return self.process.wait(grace_seconds)

    def kill(self):
        if self.process and self.process.poll() is None:
            for process in (*self.process.children(recursive=True), self.process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
