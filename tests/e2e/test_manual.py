"""Documentation tests: code blocks run, links resolve, and the reference pages are complete."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import typer

from coteach3d.cli.local_service import find_free_port, get_isolated_environment
from coteach3d.cli.main import app
from coteach3d.client import Client, UnreachableError
from support.service import wait_until

REPOSITORY = Path(__file__).parents[2]
DOCS_PAGES = sorted((REPOSITORY / "docs").rglob("*.md"))
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *DOCS_PAGES]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_docs_links_resolve():
    broken_links = []
    for page in PAGES:
        for link_path, anchor in re.findall(
            r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)
        ):
            target = page.parent / (link_path or page.name)
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.relative_to(REPOSITORY)}: {link_path}#{anchor}")
    assert not broken_links


def test_readme_lists_every_page():
    listed_pages = re.findall(r"^\| \[.+\]\((docs/.+?)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(REPOSITORY / page for page in listed_pages) == DOCS_PAGES


def list_command_paths(group):
    """Return the full name of each leaf command of `group`, such as "delete version"."""
    paths = set()
    for command_name, command in group.commands.items():
        if hasattr(command, "commands"):
            paths |= {f"{command_name} {path}" for path in list_command_paths(command)}
        else:
            paths.add(command_name)
    return paths


def list_documented_commands(page):
    """Return the commands in the first column of the `Command` tables, without arguments."""
    tables = re.findall(r"^\| Command \|.*\n((?:\|.*\n)+)", read_prose(page), re.MULTILINE)
    cells = [row.split("|")[1] for table in tables for row in table.splitlines()]
    usages = [usage for cell in cells for usage in re.findall(r"`([^`]+)`", cell)]
    # Arguments begin with an uppercase letter, a bracket or a dash.
    return {re.split(r" [A-Z\[-]", usage)[0] for usage in usages}


def test_command_tables_match_cli_commands():
    documented_commands = list_documented_commands(REPOSITORY / "docs/reference/commands.md")
    assert documented_commands == list_command_paths(typer.main.get_command(app))


def test_docs_cover_every_client_method():
    method_names = {
        attribute_name
        for attribute_name in vars(Client)
        if attribute_name[0] != "_" and attribute_name != "close"
    }
    documented_names = re.findall(r"`([\w-]+)", read_prose(REPOSITORY / "docs/reference/client.md"))
    assert method_names <= set(documented_names)


class DocsRunner:
    """Run the code blocks of a page in an empty directory, substituting only the port."""

    def __init__(self, directory, stack):
        self.directory = directory
        self.stack = stack
        self.port = str(find_free_port())
        self.client = stack.enter_context(Client(f"127.0.0.1:{self.port}", key=""))
        self.environment = get_isolated_environment() | {
            "COTEACH3D_PORT": self.port,
            "COTEACH3D_URL": self.client.url,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        (directory / ".venv").symlink_to(sys.prefix)

    def run_command(self, *command):
        options = {
            "cwd": self.directory,
            "env": self.environment,
            "capture_output": True,
            "text": True,
        }
        result = subprocess.run(command, **options)
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
        print(command[-1], result.stderr, result.stdout)  # shown if a later assertion fails
        return result.stdout

    def start_service(self):
        log_file = self.stack.enter_context((self.directory / "service.log").open("wb"))
        server = subprocess.Popen(
            ["coteach3d", "serve"],
            cwd=self.directory,
            env=self.environment,
            stdout=log_file,
            stderr=log_file,
        )
        self.stack.enter_context(server)
        self.stack.callback(server.terminate)

        def is_ready():
            assert server.poll() is None
            with suppress(UnreachableError):
                return self.client.ready()

        wait_until(is_ready)

    def run_page(self, page):
        """Run the code blocks of `page` and return their combined standard output."""
        output = ""
        program = ""
        for language, block in CODE_BLOCK_PATTERN.findall((REPOSITORY / page).read_text()):
            block = block.replace(":8000", f":{self.port}")
            for target in re.findall(r"^make (\S+)", block, re.MULTILINE):
                self.run_command("make", "--dry-run", "--directory", REPOSITORY, target)
            if re.fullmatch(r"(make|coteach3d) serve\b.*\n", block):
                self.start_service()
            elif language == "sh" and not block.startswith("make "):  # tested separately
                output += self.run_command("bash", "-euo", "pipefail", "-c", block)
            elif language == "python":
                program += block
        return output + self.run_command(sys.executable, "-c", program)


@pytest.fixture
def docs_runner(tmp_path):
    with ExitStack() as stack:
        yield DocsRunner(tmp_path, stack)


@pytest.mark.slow
def test_readme_examples_train_evaluate_and_roll_back(docs_runner):
    output = docs_runner.run_page("README.md")
    assert re.search(r"^plant .* learnt", output, re.MULTILINE)
    assert [change.version for change in docs_runner.client.history()] == [1, 3, 1, 2, 1]
    assert [job.status for job in docs_runner.client.jobs()] == ["succeeded"] * 4


@pytest.mark.slow
def test_tutorial_and_dependent_pages_run(docs_runner):
    output = docs_runner.run_page("docs/guides/tutorial.md")
    assert re.search(r"Version 2 finds.*?^plant ", output, re.DOTALL | re.MULTILINE)
    baseline_scores, new_scores = (
        job.scores.classes for job in list(docs_runner.client.jobs())[1::-1]
    )
    assert new_scores["plant"].ap25 > 50
    for class_name, score in baseline_scores.items():
        assert new_scores[class_name].ap25 == pytest.approx(score.ap25, abs=2)
    assert docs_runner.client.active() == 2

    assert "b'plant'" in docs_runner.run_page("docs/reference/inference-protocol.md")
    docs_runner.run_page("docs/reference/commands.md")
    docs_runner.client.rollback()
    assert "learnt" in docs_runner.run_page("docs/reference/client.md")
