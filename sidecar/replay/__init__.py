"""Runs recorded traffic through the real scheduler in virtual time, before a model of the upstream."""
