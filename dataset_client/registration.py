"""Registering pipelines with a service, and making datasets that read them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from dataset_client.control.connection import Connection
from dataset_client.dataset import DataServiceDataset, Unregistered, id_text
from dataset_client.launch import embedded
from dataset_client.options import TIMEOUT_SECONDS, ShardingPolicy
from dataset_core import settings
from dataset_core.net import addresses, rpc
from dataset_core.net.security import TLS
from dataset_core.pipeline.building import Pipeline
from dataset_core.plan import shipping
from dataset_core.plan.own_modules import PyModule
from dataset_core.plan.plan import Plan
from dataset_core.protos import service_pb2 as pb

Service = str | tuple[str, str] | None


def distribute(
    pipeline: Pipeline,
    service: Service = None,
    processing_mode: str | ShardingPolicy = "distributed_epoch",
    *,
    py_modules: Iterable[PyModule] | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> DataServiceDataset:
    """Runs the pipeline on a cluster's workers, and returns the dataset to iterate, once for each epoch.

    Args:
        service: The dispatcher, as in "grpc://host:5050". By default it is DATASET_SERVICE_ADDRESS, or else a
            cluster that starts on this machine and ends with this process.
        processing_mode: "distributed_epoch" gives each row once an epoch. docs/options.md has the others.
        py_modules: Modules or packages to send whole. Those of your own that the functions use are sent anyway.
        env: Environment variables for the processes that run the functions.
        **options: Those of DataServiceDataset, such as `job_name`, `consumer_index` and `num_consumers`.
    """
    return _dataset(Unregistered(_plan_of(pipeline), py_modules, env), processing_mode, service, options)


def from_dataset_id(
    processing_mode: str | ShardingPolicy, service: Service, dataset_id: str | bytes | int, **options: Any
) -> DataServiceDataset:
    """Reads a registered dataset. It needs neither the pipeline's code nor its files."""
    return _dataset(id_text(dataset_id), processing_mode, service, options)


def register_dataset(
    service: Service,
    pipeline: Pipeline,
    dataset_id: str | bytes | int | None = None,
    *,
    py_modules: Iterable[PyModule] | None = None,
    env: Mapping[str, str] | None = None,
    **options: Any,
) -> str:
    """Stores the pipeline under an id, which it returns. An id in use must name the same pipeline.

    `options` are `token`, `tls`, `timeout` and `connect_timeout`.
    """
    record = shipping.pack(_plan_of(pipeline), py_modules, env)
    record.id = record.uid[:12] if dataset_id is None else id_text(dataset_id)
    with connect(service, **options) as connection:
        connection.register(record)
        connection.describe(pb.DatasetQuery(uid=record.uid, without_plan=True), wait_for_workers=False)
    return record.id


def delete_dataset(service: Service, dataset_id: str | bytes | int, **options: Any) -> None:
    """Frees the id. Datasets that already read it carry on."""
    query = pb.DatasetQuery(id=id_text(dataset_id))
    with connect(service, **options) as connection:
        connection.call(connection.stub.DeleteDataset, query)


def named_service(service: Service) -> Service:
    """The argument or the environment's service. None stands for the local cluster."""
    return os.environ.get(f"{settings.PREFIX}ADDRESS") or None if service is None else service


def connect(
    service: Service,
    *,
    token: str | None = None,
    tls: TLS | None = None,
    timeout: float = TIMEOUT_SECONDS,
    connect_timeout: float = rpc.CONNECT_SECONDS,
) -> Connection:
    address, access = _locate(service, token, tls)
    return Connection(address, access["token"], access["tls"], timeout, connect_timeout)


def _locate(service: Service, token: str | None, tls: TLS | None) -> tuple[str, dict[str, Any]]:
    if (named := named_service(service)) is not None:
        return addresses.of_service(named), {"token": token, "tls": tls}
    cluster = embedded.local_cluster()
    return cluster.address, {"token": cluster.token, "tls": None}


def _dataset(
    dataset_id: str | Unregistered, mode: str | ShardingPolicy, service: Service, options: dict[str, Any]
) -> DataServiceDataset:
    shared = [name for name in ("job_name", "num_consumers") if options.get(name) is not None]
    if shared and named_service(service) is None:
        raise ValueError(
            f"{' and '.join(shared)} cannot be used on the local cluster, because each process would start "
            "its own. On one machine, first call local_cluster() of dataset_client.torch or dataset_client.jax on "
            "every rank. Else run dataset-dispatcher and dataset-worker, and pass service=."
        )
    address, access = _locate(service, options.get("token"), options.get("tls"))
    return DataServiceDataset(dataset_id, mode, address, **{**options, **access})


def _plan_of(pipeline: Pipeline) -> Plan:
    if not isinstance(pipeline, Pipeline):
        raise TypeError(f"expected a pipeline, such as read_parquet(...).batch(n), got {pipeline!r}")
    return pipeline.plan
