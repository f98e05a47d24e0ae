"""A regular package, or the `tests` that torchstain installs would hide it from the benchmarks."""
