"""The stages of gpu_check.py that are not commands of their own. Each runs as `python -m`."""
