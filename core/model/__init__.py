"""A trained model: its construction, file format and validation."""
