"""Flags, their variables, and how `dataset-client` ends."""

import signal
import subprocess

import pytest

from dataset_core import settings
from tests.support import DEADLINE, command, write_ids


def parsed(*words):
    parser = settings.Parser()
    parser.add_argument("paths", nargs="*")
    parser.setting("--all", "a switch", False)
    parser.setting("--format", "a choice", choices=["csv", "json"])
    parser.tls_settings()
    return parser.parse_args(words)


@pytest.mark.parametrize(
    ("words", "expected"), [("--all data", True), ("data --all", True), ("--all no data", False), ("data", False)]
)
def test_a_path_can_follow_a_switch(words, expected):
    flags = parsed(*words.split())
    assert (flags.all, flags.paths) == (expected, ["data"])


def test_a_variable_must_be_one_of_the_choices(monkeypatch, capsys):
    monkeypatch.setenv("DATASET_SERVICE_FORMAT", "zip")
    assert parsed("--format", "csv").format == "csv"
    with pytest.raises(SystemExit):
        parsed()
    assert "expected one of csv, json, got 'zip'" in capsys.readouterr().err


def test_a_server_name_alone_turns_tls_on():
    assert settings.tls_of(parsed()) is None
    assert settings.tls_of(parsed("--tls-server-name", "service")).server_name == "service"


def test_the_client_ends_quietly_when_its_reader_does(tmp_path):
    arguments = [command("dataset-client"), "read", write_ids(tmp_path, [50_000]), "--rows", "50000"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"id: int64\n"
        process.stdout.close()
        assert (process.stderr.read(), process.wait(DEADLINE)) == (b"", 128 + signal.SIGPIPE)


def test_a_negative_number_of_rows_is_refused(tmp_path):
    arguments = [command("dataset-client"), "read", write_ids(tmp_path, [5]), "--rows=-1"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=DEADLINE)
    assert (done.returncode, done.stderr) == (1, "dataset-client: --rows must be at least 0, got -1\n")
