"""What the benchmarks share: workloads, inputs, timers and reports."""
