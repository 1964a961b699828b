"""Presents equal-shaped pieces, one on each device, as one `jax.Array`."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import ArrayLike, NDArray

from dataset_client.jax.arguments import check_int
from dataset_client.jax.dtypes import narrow_for_jax

REPLICATED = -1

_Piece = jax.Array | NDArray[Any]


def partitioned_input(
    inputs: Sequence[ArrayLike],
    partition_dim: int = 0,
    *,
    partition_dims: Sequence[int] | None = None,
    mesh: Mesh | None = None,
    global_shape: Sequence[int] | None = None,
    name: str = "inputs",
) -> jax.Array:
    """Puts piece i on this host's device i and returns the pieces as one array. Nothing is concatenated.

    Args:
        inputs: This host's pieces, all of one shape and dtype.
        partition_dim: The axis along which the pieces follow each other. -1 means that they are replicas
            of one value, not the last axis. Replicas are never compared.
        partition_dims: In place of `partition_dim`, the number of pieces along every axis, over all hosts.
            Pieces fill that grid in row-major order. An empty sequence means replicated.
        mesh: The devices, in row-major order. By default, the first `len(inputs)` devices of every host.
        global_shape: The shape of the result. Required when the devices span hosts: JAX does not compare
            hosts, so this is what stops one whose pieces have another size.
        name: What errors call the value, usually its column.

    Raises:
        ValueError: No pieces, unequal shapes, a bad axis, a count that does not match the devices, or an
            integer that JAX would wrap.
        TypeError: Mixed dtypes, or one that a device cannot hold.
    """
    pieces = _equal_pieces(inputs, name)
    devices = _first_devices(len(pieces), name) if mesh is None else list(mesh.devices.flat)
    local = [device for device in devices if device.process_index == jax.process_index()]
    if len(local) != len(pieces):
        raise ValueError(
            f"{name!r} has {len(pieces)} pieces, but the mesh has {len(local)} devices on this host. "
            "Pass one piece for each of them."
        )

    grid = _grid(pieces[0].ndim, len(devices), partition_dim, partition_dims, name)
    shape = tuple(size * count for size, count in zip(pieces[0].shape, grid, strict=True))
    if global_shape is None and len(local) < len(devices):
        raise ValueError(
            f"{name!r} spans several hosts, which JAX does not check against each other. Pass the same "
            f"global_shape on all of them; this host's pieces imply {shape}."
        )
    if global_shape is not None and tuple(global_shape) != shape:
        raise ValueError(
            f"The {pieces[0].shape} pieces of {name!r} on host {jax.process_index()} make an array of shape "
            f"{shape}, not global_shape={tuple(global_shape)}. Give every host pieces of the same shape."
        )

    sharding = _sharding(_grid_mesh(devices, grid) if mesh is None else mesh, grid, name)
    pieces = [piece if isinstance(piece, jax.Array) else narrow_for_jax(piece, name) for piece in pieces]
    return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(pieces, local))


def _equal_pieces(inputs: Sequence[ArrayLike], name: str) -> list[_Piece]:
    if not isinstance(inputs, Sequence):
        raise TypeError(f"{name!r} must be a list of pieces, got {type(inputs).__name__}. Cut an array with np.split.")
    if not inputs:
        raise ValueError(f"{name!r} is empty. Pass at least one piece.")
    pieces = [piece if isinstance(piece, jax.Array) else np.asarray(piece) for piece in inputs]
    first = pieces[0]
    for index, piece in enumerate(pieces):
        if piece.dtype != first.dtype:
            raise TypeError(
                f"Piece {index} of {name!r} has dtype {piece.dtype}, but piece 0 has {first.dtype}. "
                "Cast the pieces to one dtype."
            )
        if piece.shape != first.shape:
            raise ValueError(
                f"Piece {index} of {name!r} has shape {piece.shape}, but piece 0 has {first.shape}. "
                "Pad the pieces to one shape, along the partitioned axis too."
            )
    return pieces


def _first_devices(per_host: int, name: str) -> list[Any]:
    hosts = [jax.local_devices(process_index=index) for index in range(jax.process_count())]
    for index, devices in enumerate(hosts):
        if len(devices) < per_host:
            raise ValueError(
                f"{name!r} has {per_host} pieces, but host {index} has {len(devices)} devices and each piece "
                "needs its own. Pass fewer pieces or, on CPU, raise jax_num_cpu_devices."
            )
    return [device for devices in hosts for device in devices[:per_host]]


def _grid(
    rank: int, num_devices: int, partition_dim: int, partition_dims: Sequence[int] | None, name: str
) -> tuple[int, ...]:
    """Returns the number of pieces along each axis; all ones for a replicated value."""
    if partition_dims is None:
        what = f"partition_dim of the rank-{rank} pieces of {name!r} (-1 means replicated)"
        axis = check_int(what, partition_dim, REPLICATED, rank - 1)
        return tuple(num_devices if index == axis else 1 for index in range(rank))
    if partition_dim != 0:
        raise ValueError(
            f"Got partition_dim={partition_dim} and partition_dims={partition_dims} for {name!r}. Pass one."
        )
    grid = tuple(check_int(f"Each of partition_dims of {name!r}", count, 1) for count in partition_dims)
    if not grid:
        return (1,) * rank
    if len(grid) != rank or math.prod(grid) != num_devices:
        raise ValueError(
            f"partition_dims={list(grid)} does not fit {name!r}. Pass one count for each of its {rank} axes, "
            f"with a product of {num_devices}, the number of pieces on all hosts."
        )
    return grid


def _grid_mesh(devices: Sequence[Any], grid: tuple[int, ...]) -> Mesh:
    axes = {f"dim{axis}": count for axis, count in enumerate(grid) if count > 1} or {"replica": len(devices)}
    return Mesh(np.array(devices).reshape(tuple(axes.values())), tuple(axes))


def _sharding(mesh: Mesh, grid: tuple[int, ...], name: str) -> NamedSharding:
    """Gives each array axis the next mesh axes in turn, which keeps piece i on device i."""
    unused = list(mesh.axis_names)
    spec = []
    for count in grid:
        axes, size = [], 1
        while size < count and unused:
            axes.append(unused.pop(0))
            size *= mesh.shape[axes[-1]]
        if size != count:
            raise ValueError(
                f"The mesh {dict(mesh.shape)} cannot be grouped, in order, into partition_dims={list(grid)} "
                f"for {name!r}. Reshape the mesh, or leave it out."
            )
        spec.append(tuple(axes) or None)
    return NamedSharding(mesh, PartitionSpec(*spec))  # type: ignore[no-untyped-call]
