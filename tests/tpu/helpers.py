from types import SimpleNamespace

import jax
import numpy as np
from jax.sharding import Mesh


def mesh_of(num_devices):
    return Mesh(np.array(jax.devices()[:num_devices]), ("data",))


def column(shape, dtype):
    return SimpleNamespace(shape=shape, dtype=np.dtype(dtype))


def ragged(rows):
    return np.fromiter((np.array(row, np.int64) for row in rows), object, len(rows))


def set_table(tables, name, parameters):
    """Starts a table from the given weights."""
    parameters = np.asarray(parameters, np.float32)
    v = np.full_like(parameters, tables.config.table(table_name=name).optimizer.initial_v)
    zeros = np.zeros_like(parameters)
    tables.load([(parameters, v, zeros, zeros)], table_name=name, step=0)


def whole(tables, name):
    return tables.retrieve_proximal_yogi_parameters(1, 0, table_name=name)
