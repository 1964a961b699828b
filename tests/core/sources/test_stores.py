"""Listing, reading and saving on mocks of S3, GCS and a web server, and on fsspec's filesystems."""

import os
import traceback
from typing import ClassVar

import fsspec
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem

import dataset_client as dc
from dataset_core import errors
from dataset_core.sources import retries
from dataset_core.sources.addresses import Address
from dataset_core.sources.files import FileSet
from dataset_core.sources.stores import http
from tests.core.sources.mocks import Mock, mock_process
from tests.core.sources.writers import FORMATS, rows_of, saved, write, write_format
from tests.support import ids


@pytest.fixture(autouse=True)
def _direct_and_prompt(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture(scope="module")
def process():
    with mock_process() as process:
        yield process


@pytest.fixture(params=["S3", "Gcs", "Web"])
def mock(request, process):
    yield (mock := Mock(process, request.param))
    assert not mock.denied


@pytest.fixture
def web(process):
    return Mock(process, "Web")


def listing(pipeline):
    return pipeline.plan.sources[0].inspect()


def test_every_format_is_read_and_known_as_on_a_disk(mock, tmp_path):
    for suffix in FORMATS:
        read, key, expected = write_format(tmp_path / suffix, suffix, [9, 0, 4])
        mock.upload(tmp_path / suffix, f"a b/{suffix}")
        remote, local = mock.read(read, f"a b/{suffix}"), read(tmp_path / suffix)
        assert ids(remote.batch(50), key) == expected
        if read is not dc.read_arrow:  # which counts the rows of local files only
            facts = [(x.fingerprint, x.contents, [s.size for s in x.splits]) for x in map(listing, [remote, local])]
            assert facts[0] == facts[1]
    assert ids(mock.read(dc.read_files, "a b/txt"), "bytes") == ids(dc.read_files(tmp_path / "txt"), "bytes")


@pytest.mark.parametrize("mock", ["S3", "Gcs"], indirect=True)
def test_partitions_are_listed_in_one_go(mock):
    names = [f"t/day={day:02}/part.txt" for day in range(60)]
    for name in [*names, "t/_temporary/0/part.txt", "t2/other.txt"]:
        mock.put(name, "a\n")
    for marker in "t/day=00/", "t/day=01":
        mock.put(marker, "")
    for path in "t", "t/", "t/day=*/*.txt", "t/**/*.txt", "t/day*":
        mock.set(log=[])
        assert mock.read(dc.read_text, path).files == [f"bucket/{name}" for name in names]
        assert len(mock.log) <= 8  # a listing has three pages
    assert len(mock.read(dc.read_text, "").files) == 61
    with pytest.raises(dc.SourceError, match="bucket/absent does not exist"):
        rows_of(mock.read(dc.read_text, "absent"))


def test_partitions_filters_and_braces(mock):
    for day in range(3):
        mock.put(f"t/day={day}/0.parquet", saved(lambda to, t: pq.write_table(t, to), pa.table({"id": [day + 10]})))
    assert rows_of(mock.read(dc.read_parquet, "t", filter=[("day", "=", 1)])) == [{"id": 11, "day": 1}]
    assert ids(mock.read(dc.read_parquet, "t/day={2,0}/*.parquet")) == [12, 10]
    mock.put("t/_delta_log/0.json", "{}")
    for path in "t", "t/day=1":
        with pytest.raises(dc.SourceError, match="/t is a Delta table"):
            rows_of(mock.read(dc.read_parquet, path))


def test_a_busy_store_is_asked_again(mock):
    for number in range(3):
        mock.put(f"t/{number}.txt", f"{number}\n")
    mock.set(failures={"list": [503], "read": [429]})
    assert ids(mock.read(dc.read_text, "t"), "text") == ["0", "1", "2"]
    assert not any(mock.failures.values())


def test_a_gcs_file_whose_first_request_fails(process):
    mock = Mock(process, "Gcs")
    mock.put("a.txt", "a\n")
    mock.set(failures={"read": [400]})  # the client gives up at once, as it does later on a 503
    assert ids(mock.read(dc.read_text, "a.txt"), "text") == ["a"]


def test_a_store_that_stays_busy_or_refuses(web):
    web.put("a.txt", "a\n")
    for status, requests in (503, 1 + retries.ATTEMPTS), (403, 1), (400, 1):
        web.set(failures={"read": [status] * 99}, log=[])
        with pytest.raises(dc.SourceError, match=rf"a\.txt: the server answered {status}"):
            rows_of(web.read(dc.read_text, "a.txt"))
        assert len(web.log) == requests


def test_googles_client_gives_up_in_time(process):
    mock = Mock(process, "Gcs")
    uri = f"gs://anonymous@bucket/a?scheme=http&endpoint_override={mock.host}"
    for paths in FileSet.of(*mock.place("a")), FileSet.of(uri):
        options = paths.locate(paths.shown[0])[0].__reduce__()[1][0]
        assert options["retry_time_limit"].total_seconds() < retries.DEADLINE_SECONDS


@pytest.mark.parametrize("mock, file_format", [("S3", "parquet"), ("Gcs", "arrow")], indirect=["mock"])
def test_saving_needs_only_rights_to_objects(mock, file_format, service):
    path, filesystem = mock.place("new/snapshot")
    options = {"format": file_format, "filesystem": filesystem, "progress": False}
    assert dc.save(dc.range(8), path, service, **options) == 8
    assert dc.save(dc.range(5), path, service, overwrite=True, **options) == 5
    assert ids(dc.load(path, filesystem=filesystem)) == list(range(5))
    assert len([name for name in mock.names if not name.endswith("/")]) == 2
    mock.put("other/folder/a.txt", "a")
    with pytest.raises(dc.ConflictError, match="holds 'folder'"):
        dc.save(dc.range(5), "bucket/other", service, **options)


class NoRename(pyarrow.fs.FSSpecHandler):
    def move(self, source, target):
        raise NotImplementedError("no rename")


def test_saving_without_a_rename_and_loading_over_http(tmp_path, service, web):
    filesystem = pyarrow.fs.PyFileSystem(NoRename(fsspec.filesystem("file")))
    assert dc.save(dc.range(8), tmp_path / "s", service, filesystem=filesystem, progress=False) == 8
    assert len(os.listdir(tmp_path / "s")) == 2
    web.upload(tmp_path / "s", "s")
    assert ids(web.read(dc.load, "s")) == list(range(8))
    with pytest.raises(dc.DataServiceError, match="HTTP can only be read"):
        dc.save(dc.range(8), web.place("new")[0], service, progress=False)


@pytest.mark.parametrize("suffix", ["txt", "parquet", "npy", "files"])
def test_an_object_that_is_replaced_at_the_same_size(mock, suffix):
    read, _, encode = FORMATS.get(suffix, (dc.read_files, "", bytes))
    mock.put(f"a.{suffix}", encode([1, 2, 3, 4]))
    source = mock.read(read, f"a.{suffix}").plan.sources[0]
    found = source.inspect()
    mock.put(f"a.{suffix}", encode([1, 3, 2, 4]))
    with pytest.raises(dc.SourceError, match=rf"a\.{suffix} changed after .* another (modification time|ETag)"):
        list(source.read(found.splits[0], found.schema, 10))


def test_an_object_that_is_replaced_while_it_is_open(mock):
    mock.put("a", bytes(1000))
    paths = FileSet.of(*mock.place("a"))
    with paths.open(*paths.find(bool)) as handle:
        assert handle.read(10) == bytes(10)
        mock.put("a", b"x" * 1000)
        with pytest.raises(dc.SourceError, match="changed after"):
            handle.read()


def test_small_reads_in_a_row_take_few_requests(web):
    web.put("a", content := bytes(range(256)) * 1000)
    paths = FileSet.of(*web.place("a"))
    with paths.open(*paths.find(bool)) as handle:
        assert b"".join(iter(lambda: handle.read(777), b"")) == content
    assert len(web.log) < 15


@pytest.mark.parametrize("lengths", [True, False])
def test_a_server_without_ranges_or_lengths(web, lengths, tmp_path, monkeypatch):
    web.set(ranges=False, lengths=lengths)
    write_format(tmp_path, "parquet", [20, 20])
    web.upload(tmp_path, "t")
    assert ids(web.read(dc.read_parquet, "t/*.parquet")) == list(range(40))
    monkeypatch.setattr(http, "WHOLE_BYTES", 100)
    with pytest.raises(dc.SourceError, match="ignores requests for a range"):
        rows_of(web.read(dc.read_parquet, "t/*.parquet"))


def test_signed_urls_and_passwords_work_and_are_never_shown(web, service):
    web.set(signature="s3cret/?", password="me:s3cret@")
    web.put("t/0.jsonl", '{"id": 0}\n')
    web.put("t/1.jsonl", '{"id": 1}\n')

    def read(path, query="", reader=dc.read_json):
        return reader(f"http://me:s3cret%40@{web.host}/{path}?Expires=1&Signature=s3cret%2F%3F{query}")

    for pipeline in map(read, ["t/{0,1}.jsonl", "t/*.jsonl", "t"]):
        assert ids(pipeline) == [0, 1]
        assert pipeline.files == [f"http://{web.host}/t/{number}.jsonl" for number in (0, 1)]
    assert ids(read("t/1", "&id=.jsonl")) == [1]
    with dc.distribute(read("t"), service) as dataset:
        shown = [repr(dataset), dataset.state_dict(), read("t").plan, ids(read("t", reader=dc.read_files), "path")]
    failing = [read("absent"), read("t", reader=dc.read_parquet), read("t").map(lambda row: 1 / 0), read("*.x")]
    failing += [dc.read_text(f"{scheme}://me:s3cret@{web.host}/a?sig=s3cret") for scheme in ("http", "unknown")]
    for pipeline in failing:
        with pytest.raises(dc.DataServiceError) as caught:
            rows_of(pipeline)
        shown += traceback.format_exception(caught.value)
    assert web.host in str(shown) and "s3cret" not in str(shown)


def test_urls_that_differ_only_in_their_queries(web):
    web.put("get1", "a\n")
    web.put("get2", "b\n")
    assert ids(web.read(dc.read_text, "get?id={2,1}"), "text") == ["b", "a"]
    with pytest.raises(dc.SourceError, match="more than once"):
        rows_of(web.read(dc.read_text, "get?id={1,1}"))


@pytest.mark.parametrize(
    "url, name",
    [
        ("s3://KEY:s3/cret@bucket/a@b", "s3://bucket/a@b"),
        ("sftp://me:s3@cret@host:22/a", "sftp://host:22/a"),
        ("abfs://box@me.dfs.core.windows.net/a?sv=1&sig=cret", "abfs://box@me.dfs.core.windows.net/a"),
        ("http://host:80/a@b", "http://host:80/a@b"),
        ("http://[::1]:80/a@b", "http://[::1]:80/a@b"),
        ("s3://bucket/part-?.csv", "s3://bucket/part-?.csv"),
        ("hf://datasets/me/name@main/a", "hf://datasets/me/name@main/a"),
    ],
)
def test_what_is_secret(url, name):
    assert Address.of(url).name == name
    assert "cret" not in str(errors.SourceError(f"cannot read {url}"))
    assert str(errors.SourceError(name)) == name


def test_keys_in_an_s3_uri(process, monkeypatch):
    mock = Mock(process, "S3")
    mock.put("t/a.txt", "a\n")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{mock.host}")
    pipeline = dc.read_text("s3://key:s3/cret@bucket/t")
    assert (pipeline.files, ids(pipeline, "text")) == (["s3://bucket/t/a.txt"], ["a"])


class Forgetful(LocalFileSystem):
    """Keeps its listings, as most of fsspec's do. They tell no sizes, and may fail as its clients do."""

    cachable = False
    failures: ClassVar[list[int]] = []

    def ls(self, path, detail=True):
        if self.failures:
            error = Exception("at http://host/a?unusual=s3cret")
            error.status = self.failures.pop()
            raise FileNotFoundError(path) from error
        if path not in self.dircache:
            self.dircache[path] = [each | {"size": None} for each in super().ls(path, True)]
        return self.dircache[path]


def test_fsspec_listings_are_fresh_sized_and_retried(tmp_path):
    pipeline = dc.read_text(tmp_path, filesystem=Forgetful())
    write(tmp_path / "a/0.txt", "0\n")
    assert ids(pipeline, "text") == ["0"]
    write(tmp_path / "a/1.txt", "1\n")
    Forgetful.failures += [429, 503]
    assert ids(pipeline, "text") == ["0", "1"] and not Forgetful.failures
