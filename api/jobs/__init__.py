"""Validating and submitting jobs."""
