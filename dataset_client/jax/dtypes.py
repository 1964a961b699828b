"""The conversion from a NumPy column to the type that JAX will hold it in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray


def jax_dtype(dtype: np.dtype[Any], column: str) -> np.dtype[Any]:
    """Returns the type that `dtype` has on a device: 64-bit types narrow unless `jax_enable_x64` is set.

    Raises:
        TypeError: A device cannot hold the type.
    """
    numeric = dtype.kind not in "mM" and jnp.issubdtype(dtype, np.number)
    if not numeric and dtype != np.bool_:
        raise TypeError(
            f"Column {column!r} has dtype {dtype}, but a device holds only numbers and booleans of a fixed "
            "shape. Encode or pad the column in the pipeline, or leave it out."
        )
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def narrow_for_jax(values: NDArray[Any], column: str) -> NDArray[Any]:
    """Casts `values` as JAX would, but refuses integers that JAX would silently wrap.

    An array that needs no cast is returned as it is, without being read.

    Raises:
        ValueError: An int64 or uint64 value does not fit in 32 bits and `jax_enable_x64` is off.
        TypeError: A device cannot hold the type.
    """
    dtype = jax_dtype(values.dtype, column)
    if dtype == values.dtype:
        return values
    if dtype.kind in "iu" and values.size:
        limits = np.iinfo(dtype)
        for extreme in (int(values.min()), int(values.max())):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(
                    f"Column {column!r} holds the {values.dtype} value {extreme}, which JAX would wrap to "
                    f"fit {dtype} ({limits.min} to {limits.max}). Hash or remap the column in the pipeline, "
                    "or set jax_enable_x64."
                )
    return values.astype(dtype)
