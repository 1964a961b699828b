"""Which names in a folder are data, and which are what people and tools keep beside it."""

import functools
import re
from collections.abc import Callable

SIDECAR_SUFFIXES = (".crc", ".csv", ".idx", ".json", ".lock", ".log", ".md", ".py", ".txt", ".yaml", ".yml")
_TABLE_SUFFIXES = {".csv", ".json", ".parquet"}
_SHARD = re.compile(r"\.(tar|tgz|tfrecords?|tfrec)\b", re.IGNORECASE)
_MARKERS = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|(dataset_info|dataset_dict|state)\.json|thumbs\.db|desktop\.ini|.*_\$folder\$",
    re.IGNORECASE,
)
_BOOKKEEPING = re.compile(
    r"_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w*\d|delta_log|snapshot\.json)"
    r"|__MACOSX|__pycache__"
)


def is_underscored(name: str) -> bool:
    """A partition's folder, such as _year=2024, is not."""
    return name.startswith("_") and "=" not in name


def is_hidden(name: str) -> bool:
    """Whether a file or a folder is never data, in any format."""
    return name[:1] in "._" and "=" not in name and (name[:1] == "." or bool(_BOOKKEEPING.fullmatch(name)))


@functools.cache
def data_files(*own: str) -> Callable[[str], bool]:
    """Passes over what people keep beside data, apart from a format's `own` suffixes. Other names count as data.

    A name that starts with an underscore is bookkeeping beside tables, as it is for Hive and Spark. A format with
    no suffixes of its own is taken for tables, unless the name is that of a tar or a TFRecord file.
    """
    others = tuple(suffix for suffix in SIDECAR_SUFFIXES if suffix not in own)

    def is_data(name: str) -> bool:
        if is_underscored(name) and (_TABLE_SUFFIXES & set(own) or not (own or _SHARD.search(name))):
            return False
        return not (name.lower().endswith(others) or _MARKERS.fullmatch(name))

    return is_data


def any_file(name: str) -> bool:
    """For a reader of whole files, whatever they hold."""
    return not (name.lower().endswith((".crc", ".idx", ".lock")) or _MARKERS.fullmatch(name))
