"""Throwaway servers and a fault relay, for the tests and the benchmarks."""
