"""Serving detections: loaded models, concurrency limits and the request path."""
