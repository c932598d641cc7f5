"""Preprocessed, labelled scenes for training and evaluation."""
