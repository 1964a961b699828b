"""How the service scales. docs/scale.md has the method and the figures.

python -m benchmarks.scale [dispatcher] [workers] [delay]
"""

import argparse
import statistics
from collections import Counter

from benchmarks.harness.servers import print_table, spread
from benchmarks.scale import cluster as scale_cluster
from benchmarks.scale import dispatcher as scale_dispatcher

median = statistics.median


def dispatcher(flags: argparse.Namespace) -> None:
    rows = []
    for job in flags.jobs:
        load = scale_dispatcher.Load(job, flags.consumers, flags.simulated, flags.executors, flags.image_ms / 1e3)
        runs = [scale_dispatcher.measure(load, flags.warm_up, flags.seconds) for _ in range(flags.repeats)]
        by_ranges = sum((Counter(run.by_ranges) for run in runs), Counter[int]())
        mean_ranges = sum(ranges * count for ranges, count in by_ranges.items()) / max(1, by_ranges.total())
        rows.append(
            {
                "Jobs": job,
                "Offered images/s": f"{load.workers * load.executors / load.image_seconds:,.0f}",
                "Images/s": spread([run.scheduled for run in runs], 0),
                "Images per CPU second": spread([run.scheduled / max(run.cores, 1e-3) for run in runs], 0),
                "Decoded, told": f"{median(r.decoded for r in runs):,.0f}, {median(r.images for r in runs):,.0f}",
                "Ranges per batch": f"{mean_ranges:.2f}",
                "Most ranges": max(by_ranges, default=0),
                "Blocks/s": f"{median(run.blocks for run in runs):,.0f}",
                "Core in use": f"{median(run.cores for run in runs):.0%}",
                "Simulators' cores": f"{median(run.simulator_cores for run in runs):.0%}",
                "Messages/s": f"{median(run.messages for run in runs):,.0f}",
                "RSS (MB)": f"{max(run.memory_bytes for run in runs) / 1e6:,.0f}",
                "Longest silence (s)": f"{max(run.longest_silence for run in runs):.2f}",
                "Dropped": sum(run.dropped for run in runs),
                "Recomputed": sum(run.recomputed for run in runs),
                "Least served": f"{min(run.least_served for run in runs):.0%}",
            }
        )
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def workers(flags: argparse.Namespace) -> None:
    rates: dict[int, list[float]] = {count: [] for count in flags.workers}
    for count in flags.workers * flags.repeats:
        rates[count].append(scale_cluster.with_workers(count, flags.warm_up, flags.seconds))
    base, ideal = median(rates[flags.workers[0]]), 1 / scale_cluster.ROW_SECONDS
    print_table(
        ["Workers", "Rows/s", "Times the first line", "Of the rate that the sleeps allow"],
        [
            [count, spread(runs, 0), f"{median(runs) / base:.2f}", f"{median(runs) / count / ideal:.1%}"]
            for count, runs in rates.items()
        ],
    )


def delay(flags: argparse.Namespace) -> None:
    runs = [
        scale_cluster.over_link(seconds, flags.workloads, flags.warm_up, flags.seconds)
        for seconds in [0, flags.delay_ms / 1e3] * flags.repeats
    ]
    sides, rows = (runs[::2], runs[1::2]), []
    for name in flags.workloads:
        firsts = [spread([1e3 * run[name][0] for run in side], 0) for side in sides]
        near, far = ([run[name][1] for run in side] for side in sides)
        rows.append([name, spread(near, 0), spread(far, 0), f"{median(far) / median(near):.0%}", *firsts])
    trips = [1e3 * median(run["round_trip"] for run in side) for side in sides]
    print(f"A round trip takes {trips[0]:.2f} ms without the delay and {trips[1]:.2f} ms with it.\n")
    print_table(["Workload", "Rows/s", "With delay", "Kept", "First batch (ms)", "With delay"], rows)


PARTS = {part.__name__: part for part in (dispatcher, workers, delay)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description="Measures how the service scales.")
    add, jobs, workloads = parser.add_argument, ["private", "coordinated"], list(scale_cluster.WORKLOADS)
    add("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--seconds", type=float, default=10, help="timed, in each run")
    add("--warm-up", type=float, default=3, help="seconds before that")
    add("--repeats", type=int, default=3)
    add("--jobs", nargs="+", choices=jobs, default=jobs, help="dispatcher: a job for each consumer, or one for all")
    add("--consumers", type=int, default=256, help="dispatcher: simulated consumers")
    add("--simulated", type=int, default=64, help="dispatcher: simulated workers")
    add("--executors", type=int, default=8, help="dispatcher: of each simulated worker")
    add("--image-ms", type=float, default=1, help="dispatcher: a simulated executor's time for each image")
    add("--workers", nargs="+", type=int, default=[1, 2, 4, 8, 16], help="workers: how many real ones")
    add("--delay-ms", type=float, default=5, help="delay: each way")
    add("--workloads", nargs="+", choices=workloads, default=workloads, metavar="NAME", help=f"delay: of {workloads}")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in flags.parts or PARTS:
        PARTS[name](flags)


if __name__ == "__main__":
    main()
