"""Carries out the core's decisions."""
