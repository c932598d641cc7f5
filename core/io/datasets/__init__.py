"""Readers and writers for the dataset layouts of labelling tools and public datasets."""
