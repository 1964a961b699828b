"""pack."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataset_client as dc
from tests.core.stages.helpers import check_everywhere, documents, same

METHODS = pytest.mark.parametrize("method", ["join", "best_fit"])


def whole(pipeline):
    (batch,) = pipeline.batch(1 << 30)
    return {name: array.tolist() for name, array in batch.items()}


def test_join_lays_documents_end_to_end():
    assert whole(dc.from_arrow(documents([3, 0, 6, 1])).pack(4, "tokens", pad=-1)) == {
        "tokens": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, -1, -1]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 1, 1], [1, 2, 0, 0]],
        "positions": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 0, 0, 0]],
    }


def test_best_fit_cuts_only_what_cannot_fit():
    assert whole(dc.from_arrow(documents([3, 0, 6, 1])).pack(4, "tokens", method="best_fit")) == {
        "tokens": [[1, 2, 3, 10], [4, 5, 6, 7], [8, 9, 0, 0]],
        "segment_ids": [[1, 1, 1, 2], [1, 1, 1, 1], [1, 1, 0, 0]],
        "positions": [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 0]],
    }


@METHODS
def test_it_keeps_the_contract_and_every_token(method, service, tmp_path):
    lengths = np.random.default_rng(0).integers(0, 40, 90)
    pq.write_table(documents(lengths), tmp_path / "a.parquet", row_group_size=25)
    rows = dc.read_parquet(tmp_path).shuffle(1).pack(32, "tokens", method=method)
    batches = check_everywhere(rows, 6, service, key=None)
    tokens, segments, positions = (np.concatenate([b[name] for b in batches]) for name in list(batches[0])[:3])
    assert sorted(tokens[segments > 0]) == list(range(1, lengths.sum() + 1))
    assert not tokens[segments == 0].any()
    owners = np.searchsorted(lengths.cumsum(), tokens)
    inside = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    assert (np.diff(tokens)[inside] == 1).all() and (np.diff(positions)[inside] == 1).all()
    assert not np.diff(owners)[inside].any() and not positions[:, 1:][~inside].any()


@pytest.mark.parametrize(("method", "least"), [("join", 0.99), ("best_fit", 0.98)])
def test_fill_on_the_lengths_of_the_tokens_workload(method, least, tmp_path):
    lengths = np.ceil(np.random.default_rng(0).lognormal(np.log(300), 1.0, 3 * 4096)).astype(int)
    pq.write_table(documents(lengths), tmp_path / "a.parquet", row_group_size=4096, use_dictionary=False)
    packed = dc.read_parquet(tmp_path).shuffle().pack(2048, "tokens", method=method, segments=False)
    filled = np.concatenate([np.count_nonzero(batch["tokens"], axis=1) for batch in packed.batch(256)])
    assert filled.sum() == lengths.sum()
    assert filled.mean() / 2048 >= least


def test_blocks_grow_until_their_tails_are_cheap():
    packed = dc.from_arrow(documents([9] * 30_000)).map(same).pack(512, "tokens")
    assert np.mean(np.array(whole(packed)["segment_ids"]) > 0) > 0.99


@METHODS
def test_columns_are_packed_alike_with_their_own_padding(method):
    table = pa.table(
        {"tokens": [[1, 2], None, [3]], "weights": pa.array([[0.5, 1], [], [2]], pa.large_list(pa.float32()))}
    )
    packed = dc.from_arrow(table).pack(4, method=method, pad={"tokens": -100}, segments=False)
    assert whole(packed) == {"tokens": [[1, 2, 3, -100]], "weights": [[0.5, 1, 2, 0]]}


def test_lists_of_one_fixed_length_and_of_none():
    assert whole(dc.from_numpy(np.arange(6).reshape(2, 3)).pack(2))["data"] == [[0, 1], [2, 3], [4, 5]]
    assert list(dc.from_arrow(documents([0, 0])).pack(4, "tokens")) == []


def test_a_failed_block_gives_no_sequence_that_its_repair_would_change():
    def fail_late(row):
        if row["id"] == 77:
            raise KeyError("bad")
        return row

    rows = iter(dc.from_arrow(documents([3] * 100)).map(fail_late).pack(4, "tokens"))
    with pytest.raises(dc.UserFunctionError, match="row 77"):
        next(rows)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"id": [1], "tokens": [[1]]}, {}, "'id' is int64, not a list of numbers. Name the columns"),
        ({"tokens": [["a"]]}, {}, "not a list of numbers"),
        ({"tokens": [[1]], "labels": [[1, 2]]}, {}, "1 in 'tokens' and 2 in 'labels'"),
        ({"tokens": [[1, None]]}, {}, "holds a null"),
        ({"positions": [[1]]}, {}, "adds the column 'positions'"),
        ({"tokens": pa.array([[1]], pa.list_(pa.uint16()))}, {"pad": -1}, "pad=-1 does not fit"),
        ({"tokens": [[1]]}, {"pad": {"label": 1}}, "pad= names"),
        ({"tokens": [[1]]}, {"method": "first_fit"}, "method must be"),
    ],
)
def test_refusals(columns, options, message):
    with pytest.raises(ValueError, match=message):
        list(dc.from_arrow(pa.table(columns)).pack(4, **options))


def segments(batch):
    """The tokens of each segment of each row."""
    return [
        [[token for token, its in zip(tokens, numbers, strict=True) if its == n] for n in range(1, max(numbers) + 1)]
        for tokens, numbers in zip(batch["tokens"], batch["segment_ids"], strict=True)
    ]


@METHODS
@pytest.mark.parametrize("overflow", ["truncate", "drop", "error"])
def test_no_document_is_split_under_another_overflow(method, overflow):
    table = documents(np.random.default_rng(0).integers(0, 24, 300))
    packed = whole(dc.from_arrow(table).skip_errors(300).pack(16, method=method, overflow=overflow, keep="id"))
    found = [pair for row in zip(packed["id"], segments(packed), strict=True) for pair in zip(*row, strict=True)]
    given = enumerate(table["tokens"].to_pylist())
    expected = [(i, tokens[:16]) for i, tokens in given if tokens and (len(tokens) <= 16 or overflow == "truncate")]
    assert (found if method == "join" else sorted(found)) == expected


def test_whole_documents_are_fitted_unless_they_are_to_be_joined():
    rows = dc.from_arrow(documents([3, 3, 1, 1]))
    assert segments(whole(rows.pack(4, "tokens", overflow="drop"))) == [[[1, 2, 3], [7]], [[4, 5, 6], [8]]]
    joined = rows.pack(4, "tokens", overflow="drop", method="join")
    assert segments(whole(joined)) == [[[1, 2, 3]], [[4, 5, 6], [7]], [[8]]]


def test_a_document_that_overflows_is_named(service, tmp_path):
    pq.write_table(documents([2] * 70 + [9, 2]), tmp_path / "chats.parquet")
    pipeline = dc.read_parquet(tmp_path).shuffle().map(same).pack(8, "tokens", overflow="error")
    message = r"row 70 of .*chats.parquet.* has 9 values in 'tokens'"
    with pytest.raises(dc.SchemaError, match=message), dc.distribute(pipeline, service) as dataset:
        list(dataset)


@METHODS
def test_keep_names_the_document_of_each_segment_and_changes_no_row(method, service):
    table = documents(np.random.default_rng(0).integers(0, 40, 90))
    rows = dc.from_arrow(table.append_column("name", pa.array([f"d{i}" for i in range(90)]))).shuffle(1)
    kept = rows.pack(32, "tokens", method=method, keep=["id", "name"])
    with dc.distribute(kept.batch(100, "pad"), service) as dataset:
        (batch,) = dataset
    batch = {name: column[batch["_valid"]].tolist() for name, column in batch.items()}
    assert batch["tokens"] == whole(rows.pack(32, "tokens", method=method))["tokens"]
    for numbers, names, pieces in zip(batch["id"], batch["name"], segments(batch), strict=True):
        assert list(names) == [f"d{i}" for i in numbers]
        assert all(set(piece) <= set(table["tokens"][i].as_py()) for i, piece in zip(numbers, pieces, strict=True))
