"""Benchmarks: `python -m tests.benchmarks --help`. They need Linux and the `bench` extra."""
