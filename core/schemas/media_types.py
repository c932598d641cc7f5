"""The media types of request and response bodies."""

BINARY_MEDIA_TYPE = "application/octet-stream"
JSON_MEDIA_TYPE = "application/json"
PROBLEM_MEDIA_TYPE = "application/problem+json"
ZIP_MEDIA_TYPE = "application/zip"
