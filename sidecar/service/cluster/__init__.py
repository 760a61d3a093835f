"""Limits that hold across several sidecars, through Valkey."""
