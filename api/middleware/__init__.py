"""ASGI middleware: authentication and request logging."""
