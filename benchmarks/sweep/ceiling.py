"""The ceiling of a case of `benchmarks.sweep`: its bare job in a process on each core, delivering nothing."""

import pyarrow as pa

from benchmarks.harness.rates import endless, on_every_core, steady_rate
from benchmarks.sweep.trial import Timing, Trial, form_of, rows_in


def _one_core(core: int, trial: Trial) -> Timing:
    pa.set_cpu_count(1)
    share = trial.share(core)
    batches = endless(lambda: trial.batches(share))
    form = form_of(next(batches))
    return Timing(steady_rate(map(rows_in, batches), trial.seconds / 2), form)


def run(trial: Trial) -> Timing:
    timings = on_every_core(_one_core, trial)
    return Timing(sum(each.rate for each in timings), timings[0].form)
