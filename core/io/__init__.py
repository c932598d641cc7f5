"""Readers and writers for point-cloud files, label files and datasets."""
