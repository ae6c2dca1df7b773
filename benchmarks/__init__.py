"""The benchmarks behind docs/performance.md: `make benchmarks`, or `python -m benchmarks --help`."""
