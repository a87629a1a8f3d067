"""Mutual TLS. A job has one self-signed certificate; each side presents it and trusts nothing else."""

import socket
import ssl
from datetime import UTC, datetime
from pathlib import Path

from outlast import disk
from outlast.wire.control import Address
from outlast.wire.tunnels import Tunnel, through


def create_identity(path: Path) -> None:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "outlast job")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        # Always valid: neither a node's wrong clock nor a job's long life may lock it out.
        not_valid_before=datetime(1970, 1, 1, tzinfo=UTC),
        not_valid_after=datetime(9999, 12, 31, tzinfo=UTC),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    disk.write(path, certificate.public_bytes(pem) + secret, mode=0o600)


def context(identity: Path, *, server: bool = False) -> ssl.SSLContext:
    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    made.minimum_version = ssl.TLSVersion.TLSv1_3
    made.check_hostname = False
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_cert_chain(identity)
    made.load_verify_locations(identity)
    if server:
        made.num_tickets = 0
    return made


def dial(address: Address, client: ssl.SSLContext, timeout: float, tunnel: Tunnel | None = None) -> ssl.SSLSocket:
    if tunnel:
        plain = through(tunnel)
        plain.settimeout(timeout)
    else:
        plain = socket.create_connection((address.host, address.port), timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client.wrap_socket(plain)
