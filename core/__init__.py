"""The domain logic, independent of the HTTP API, the worker and the command line."""
