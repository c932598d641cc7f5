"""Response schemas and literals shared by the server, the client and the command line.

The client imports this package, so it imports only pydantic, the standard library and core.errors.
`coteach3d --help` imports `choices` and `jobs`, which must not import pydantic.
"""
