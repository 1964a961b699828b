"""Every page's code is run by some test, and its links, commands, flags and names are real."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import io
import itertools
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import dataset_client as dc
from dataset_core import settings
from tests.docs import pages, reference
from tests.support import ROOT

COMMANDS = {
    "dataset-client": "dataset_client.cli",
    "dataset-dispatcher": "dispatcher.cli",
    "dataset-worker": "worker.cli",
    "dataset_core.health": "dataset_core.health",
}
FLAG = r"(?<![\w-])--[a-z][\w-]*"
each_page = pytest.mark.parametrize("page", pages.PAGES)


@functools.cache
def blocks_that_tests_run():
    found = set()
    for file in (ROOT / "tests").rglob("*.py"):
        if "pages.run(" in (source := file.read_text()):
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "pages.run":
                    page, *headings = map(ast.literal_eval, node.args)
                    found |= {(page, block) for block in pages.code(page, *headings)}
    return found


def parse(name, *arguments):
    """Has the command's own parser read the arguments, and stops before the command does anything."""

    class Parsed(Exception):
        pass

    def parse_only(parser, parse_args=settings.Parser.parse_args):
        raise Parsed(parse_args(parser))

    with (
        mock.patch.object(sys, "argv", [name, *arguments]),
        mock.patch.object(settings.Parser, "parse_args", parse_only),
        pytest.raises(Parsed) as parsed,
    ):
        importlib.import_module(COMMANDS[name]).main()
    return parsed.value.args[0]


@functools.cache
def flags_of(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit, match="0"):
        parse(*command, "--help")
    return set(re.findall(rf"^  ({FLAG})", shown.getvalue(), re.MULTILINE)) - {"--version"}


def all_flags():
    subcommands = [("dataset-client", name) for name in ("dashboard", "read", "save", "status")]
    return set().union(*(flags_of(*command) for command in [*zip(COMMANDS), *subcommands]))


@functools.cache
def found_in(pattern, *globs):
    return {name for glob in globs for file in ROOT.glob(glob) for name in re.findall(pattern, file.read_text())}


def prose(page):
    return re.sub(r"```.*?```", "", pages.text(page), flags=re.DOTALL)


def first_column(page, heading):
    """The names in the first column of the tables under the heading."""
    section = re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", pages.text(page), re.DOTALL | re.MULTILINE)[1]
    return {name for cell in re.findall(r"^\|([^|]*)", section, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}


@each_page
def test_a_test_runs_each_block_of_python(page):
    blocks = pages.blocks(page)
    assert 2 * len(blocks) == pages.text(page).count("```")
    assert {block.language for block in blocks} <= {"python", "sh", "console", "yaml", "json", "text", ""}
    left_out = [each for each in blocks if each.language == "python" and (page, each) not in blocks_that_tests_run()]
    assert not left_out, "call pages.run on these in a test"


@each_page
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for path, _, anchor in (link.partition("#") for link in links):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@each_page
def test_the_commands_accept_what_the_shell_blocks_give_them(page):
    for words in pages.commands(page):
        words = words[2:] if words[:2] == ["python", "-m"] else words
        if (name := Path(words[0]).name).startswith(("dataset-", "dataset_")):
            parse(name, *itertools.takewhile(lambda word: word not in ("&", "&&", "|"), words[1:]))


@each_page
def test_flags_variables_and_files_in_the_text_exist(page):
    quoted = [span for span in re.findall(r"`([^`]*)`", prose(page)) if span.startswith(("--", *COMMANDS))]
    of_scripts = found_in(rf'"({FLAG})"', "examples/*.py", "benchmarks/**/*.py", "tests/reliability/*.py")
    assert set(re.findall(FLAG, " ".join(quoted))) <= all_flags() | of_scripts | {"--help", "--version"}

    variables = {flag[2:].upper().replace("-", "_") for flag in all_flags()}
    variables |= found_in(r"(?:DATASET_SERVICE_|PREFIX\})(\w+)", "compose.yaml", "dataset_*/**/*.py")
    assert set(re.findall(r"DATASET_SERVICE_(\w+)", pages.text(page))) <= variables

    modules = re.findall(r"python -m ((?:benchmarks|dataset_\w+|tests)[\w.]*)", pages.text(page))
    files = re.findall(r"(?<![\w/.-])(?:examples|tests|deploy|\.ci)/[\w/.-]*\w", pages.text(page))
    assert [name for name in modules if not importlib.util.find_spec(name)] == []
    assert [name for name in files if not (ROOT / name).exists()] == []


def test_the_servers_flags_are_all_listed():
    listed = first_column("docs/deployment.md", "Flags") - set(COMMANDS)
    assert listed == flags_of("dataset-dispatcher") | flags_of("dataset-worker")


def test_the_datasets_options_are_all_listed():
    options = set(inspect.signature(dc.DataServiceDataset).parameters) - {"dataset_id", "address", "protocol"}
    assert first_column("docs/options.md", "Options") == options


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.text(), "run python -m tests.docs.reference"


def test_the_errors_are_all_listed():
    errors = {name for name in dc.__all__ if name.endswith("Error")} - {"DataServiceError"}
    assert first_column("docs/failures.md", "Errors") == errors
