"""The pipelines of the golden files. Every release runs this module, so it uses only what 0.1.0 had.

Stored datasets and snapshots hold digests of these functions: add others rather than change them.
"""

import random
import zlib

import numpy as np

import dataset_client as dc


def coin(row, rng):
    return rng.random() < 0.7


def draws(row, rng):
    return {"id": row["id"], "u": [rng.integers(1000), random.randrange(1000), np.random.randint(1000)]}


def batch_draws(batch, rng):
    return {"id": batch["id"], "v": rng.integers(1000, size=len(batch["id"]))}


def reverse(batch):
    return {"id": batch["id"][::-1]}


def tokens(row):
    return {"tokens": np.full(1 + row["id"] * 7 % 23, row["id"])}


def copies(row, rng):
    return [{"id": row["id"]}] * rng.integers(3)


def fragile(row):
    if row["id"] % 97 == 50:
        raise ValueError("a bad row")
    return {"id": row["id"]}


def only_id(row):
    return {"id": row["id"]}


def generate(shard):
    return ({"id": 1000 * shard + i} for i in range(150 + 10 * shard))


class Squares:
    def __len__(self):
        return 700

    def __getitem__(self, index):
        return {"id": index * index}


def pipelines(folder, weights=(3, 1)):
    """By name, without their `batch`."""
    parquet, csv, lines = dc.read_parquet(folder / "groups"), dc.read_csv(folder / "csv"), dc.read_json(folder / "json")
    large, numbers = dc.read_parquet(folder / "large"), dc.range(5000, 5600)
    tiny_json, tiny_parquet = dc.read_json(folder / "tiny-json"), dc.read_parquet(folder / "tiny-parquet")
    windows = parquet.shuffle(2, window_rows=400)
    mixed = dc.mix([windows, numbers.shuffle(1)], weights)
    return {
        "in order": parquet.map(draws),
        "range": dc.range(2000).shuffle(1).map(draws),
        "random filter": parquet.filter(coin).shuffle(3, window_rows=400).map(draws),
        "flat_map": numbers.flat_map(copies).shuffle(4, window_rows=200).repeat(2),
        "map_batches before shuffle": parquet.map_batches(reverse).shuffle(5, window_rows=400),
        "map_batches after shuffle": windows.map_batches(batch_draws, batch_size=10),
        "pack": windows.map(tokens).pack(32),
        "best fit before shuffle": lines.map(tokens).pack(32, method="best_fit").shuffle(6),
        "mix": mixed,
        "map after mix": mixed.map(draws),
        "mix until first": dc.mix([parquet.filter(coin), numbers.filter(coin).repeat(2)], weights, until="first"),
        "nested mix": dc.concat(numbers.map(draws), dc.mix([lines, numbers], weights).map(draws).take(900)),
        "concat": dc.concat(numbers.filter(coin), windows.filter(coin).take(700), lines.take(300)),
        "narrowed": parquet.skip(250).take(1500).shuffle(7, window_rows=400).map(draws),
        "narrowed by a filter": parquet.map(draws).skip(250).take(1500).filter(coin),
        "map after take": windows.filter(coin).take(900).map(draws).repeat(2).skip(30),
        "map_batches after take": windows.take(500).map_batches(batch_draws),
        "map_batches after mix": mixed.map_batches(reverse).take(600),
        "take of a mix in a concat": dc.concat(numbers.take(9), dc.mix([numbers, lines.filter(coin)]).take(300)),
        "repeat then take": numbers.shuffle(8).repeat().skip(100).take(1700).map(draws),
        "buckets": windows.map(tokens).bucket_by_length("tokens", [8, 24]),
        "buckets after mix": mixed.map(tokens).bucket_by_length("tokens", [8, 16, 24]).skip(40),
        "skip_errors": windows.map(fragile).skip_errors(21),
        "skip_errors in a mix": dc.mix([lines.map(fragile), numbers.map(fragile).repeat(2)], weights).skip_errors(33),
        "split": parquet.split(0.6, key="id")[0].shuffle(9),
        "large rows": large.shuffle(2),
        "large rows, mapped": large.shuffle(2).map(only_id).filter(coin),
        "tiny uncounted files": tiny_json.shuffle(1).map(draws),
        "tiny counted files": tiny_parquet.shuffle(1).map(draws),
        "csv": csv.shuffle(10, window_rows=400),
        "json": lines.filter(coin).shuffle(11),
        "text": dc.read_text(folder / "text").shuffle(12, window_rows=400),
        "webdataset": dc.read_webdataset(folder / "tar").shuffle(13),
        "npy": dc.read_numpy({"id": folder / "npy"}).shuffle(14),
        "files": dc.read_files(folder / "files").shuffle(15).select("bytes"),
        "from_numpy": dc.from_numpy({"id": np.arange(900)}).shuffle(16),
        "from_indexable": dc.from_indexable(Squares()).shuffle(17).map(draws),
        "from_generator": dc.from_generator(generate, 5).shuffle(18, window_rows=300).map(draws),
    }


def batched(pipeline, name):
    size = 600 if name.startswith("tiny") else 6 if "buckets" in name or name == "files" else 48
    return pipeline.batch(global_size=size, remainder="pad")


def digest(*batches):
    """Of the values of one step, however they are divided among consumers."""
    checksum = 0
    for name in sorted(batches[0]):
        for value in (value for batch in batches for value in batch[name]):
            wide = isinstance(value, np.ndarray) and value.dtype != object
            content = value if isinstance(value, bytes) else value.tobytes() if wide else str(value).encode()
            checksum = zlib.crc32(content, checksum)
    return f"{checksum & 0xFFFF:04x}"


def digests(batches):
    return [digest(batch) for batch in batches]
