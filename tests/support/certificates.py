"""TLS certificates for servers on loopback."""

import subprocess

from support.servers import find_executable


def write_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1. Return its path and that of its key."""
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    command = [
        *(find_executable("openssl"), "req", "-x509", "-nodes", "-subj", "/CN=tests"),
        *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate_path, "-keyout", key_path),
    ]
    subprocess.run(command, check=True, capture_output=True)
    return certificate_path, key_path
