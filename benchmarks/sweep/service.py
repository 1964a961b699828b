"""A case of `benchmarks.sweep` through the service."""

import dataset_client as dc
from benchmarks.harness.rates import endless
from benchmarks.harness.workloads import CORES
from benchmarks.sweep.cases import CASES
from benchmarks.sweep.trial import Timing, Trial, train


def _read(trial: Trial, *address: str) -> Timing:
    case, opener = CASES[trial.name], dc.distribute
    if case.adaptor == "torch":
        from dataset_client.torch import IterableDataset as opener
    elif case.adaptor == "jax":
        from dataset_client.jax import DeviceFeed as opener
    with opener(case.served(trial.folder), *address, data_transfer_protocol=case.protocol) as dataset:
        batches = dataset.to_tf_dataset() if case.adaptor == "tensorflow" else dataset
        return train(endless(lambda: batches), trial.seconds)


def _on_ray(trial: Trial) -> Timing:
    import dataset_client.ray
    from benchmarks.sweep import on_ray as sweep_ray

    sweep_ray.start_cluster()
    address = dataset_client.ray.start(1, processes=CORES)
    try:
        return sweep_ray.in_a_task(_read, trial, address)
    finally:
        dataset_client.ray.stop(address)


def run(trial: Trial) -> Timing:
    return _on_ray(trial) if trial.adaptor == "ray" else _read(trial)
