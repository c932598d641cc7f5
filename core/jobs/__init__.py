"""Job options and worker notification, shared by the API and the worker."""
