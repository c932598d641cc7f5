"""Validation of scans and datasets, with statistics and reports."""
