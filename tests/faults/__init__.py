"""Forks, outages, signals and exits, on real Postgres."""
