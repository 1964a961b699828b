"""The description of a model's embedding tables: frozen data, checked when it is built."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from dataset_client.jax.arguments import check_int, check_type
from dataset_client.tpu.yogi import ProximalYogi
from dataset_core import checks

# Ids are int32 on the devices, and rows are padded up to a multiple of the device count.
MAX_VOCABULARY_SIZE = 2**31 - 2**20

RowSplit = Literal["div", "mod"]


@dataclass(frozen=True)
class TableConfig:
    """One float32 table.

    Attributes:
        name: Unique among the tables.
        vocabulary_size: The number of rows; ids run from 0 to one below it.
        dimension: The number of columns.
        optimizer: How its rows are trained.
        initial_stddev: Scale of the truncated normal that rows start from; by default `dimension ** -0.5`.
    """

    name: str
    vocabulary_size: int
    dimension: int
    optimizer: ProximalYogi = field(default_factory=ProximalYogi)
    initial_stddev: float | None = None

    def __post_init__(self) -> None:
        checks.text("A table's name", self.name)
        where = f"of table {self.name!r}"
        rows = check_int(f"vocabulary_size {where}", self.vocabulary_size, 1, MAX_VOCABULARY_SIZE)
        object.__setattr__(self, "vocabulary_size", rows)
        object.__setattr__(self, "dimension", check_int(f"dimension {where}", self.dimension, 1))
        check_type(f"optimizer {where}", self.optimizer, ProximalYogi, "ProximalYogi(...)")
        if self.initial_stddev is not None:
            if not 0 <= self.initial_stddev < math.inf:
                raise ValueError(f"initial_stddev {where} must be in [0, inf), got {self.initial_stddev}.")
            object.__setattr__(self, "initial_stddev", float(self.initial_stddev))


@dataclass(frozen=True)
class FeatureConfig:
    """One column of ids. Several features may share a table.

    Attributes:
        name: The batch's column, and the key of its activations.
        table: The name of the table that the ids are rows of.
        combiner: How the rows for one example's ids become one. An example with no ids gets zeros.
    """

    name: str
    table: str
    combiner: Literal["sum", "mean"] = "sum"

    def __post_init__(self) -> None:
        checks.text("A feature's name", self.name)
        checks.choice(f"combiner of feature {self.name!r}", self.combiner, ("sum", "mean"))


@dataclass(frozen=True)
class EmbeddingConfig:
    """All tables and the features that read them. Every host must have the same one.

    Attributes:
        tables: A table's position here is its `table_id`.
        features: By default each table is read, with "sum", by the column of the same name.
        row_split: Which rows make up a shard in `retrieve_proximal_yogi_parameters` and `load`: a contiguous
            block ("div") or every n-th ("mod").
        seed: Fixes the initial rows, whatever the number of hosts and devices.
    """

    tables: Sequence[TableConfig]
    features: Sequence[FeatureConfig] = ()
    row_split: RowSplit = "div"
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "tables", _unique("tables", self.tables, TableConfig))
        if not self.tables:
            raise ValueError("EmbeddingConfig has no tables. Pass at least one TableConfig.")
        features = self.features or [FeatureConfig(table.name, table.name) for table in self.tables]
        object.__setattr__(self, "features", _unique("features", features, FeatureConfig))
        for feature in self.features:
            self.table(table_name=feature.table)
        checks.choice("row_split", self.row_split, ("div", "mod"))
        object.__setattr__(self, "seed", check_int("seed", self.seed, 0, 2**31 - 1))

    def table(self, table_id: int = -1, table_name: str = "") -> TableConfig:
        """Returns the table with the given position or name; exactly one must be set."""
        if (table_id != -1) == bool(table_name):
            raise ValueError(f"Set exactly one of table_id and table_name, got {table_id!r} and {table_name!r}.")
        if not table_name:
            return self.tables[check_int("table_id", table_id, 0, len(self.tables) - 1)]
        for table in self.tables:
            if table.name == table_name:
                return table
        raise ValueError(f"There is no table {table_name!r}. Choose from {[table.name for table in self.tables]}.")

    def settings(self) -> dict[str, Any]:
        """Returns every setting under a readable name, so that a difference can be pointed at."""
        settings: dict[str, Any] = {"row_split": self.row_split, "seed": self.seed}
        for kind, items in (("table", self.tables), ("feature", self.features)):
            settings[f"the list of {kind}s"] = [item.name for item in items]
            for item in items:
                settings |= {f"{key} of {kind} {item.name!r}": value for key, value in asdict(item).items()}
        return settings

    def require_same(self, other: "EmbeddingConfig", origin: str) -> None:
        """Raises ValueError, naming the setting, unless `other` equals this config from `origin`."""
        check_type("config", other, EmbeddingConfig, "EmbeddingConfig(...)")
        theirs = other.settings()
        for key, value in self.settings().items():
            if theirs.get(key) != value:
                raise ValueError(
                    f"config differs from the one {origin}: {key} is {theirs.get(key)}, not {value}. "
                    "Pass the same config to every step."
                )


def _unique(what: str, items: Sequence[Any], expected: type) -> tuple[Any, ...]:
    items = tuple(items)
    for item in items:
        check_type(f"Each of {what}", item, expected, f"{expected.__name__}(...)")
    if repeated := [name for name, count in Counter(item.name for item in items).items() if count > 1]:
        raise ValueError(f"Several {what} are named {repeated[0]!r}. Give each a name of its own.")
    return items
