"""A certificate authority whose certificates for 127.0.0.1 go into two files."""

import ssl

import trustme


class Certificates:
    def __init__(self, folder):
        self.authority = trustme.CA()
        self.cert, self.key = folder / "tls.crt", folder / "tls.key"
        self.settings = {"tls_cert_file": self.cert, "tls_key_file": self.key}
        self.environ = {f"BATCHGATE_{n.upper()}": str(path) for n, path in self.settings.items()}
        self.serving = self.write()

    def issue(self, **options):
        """The PEM of a new chain, through an intermediate, and of its key."""
        leaf = self.authority.create_child_ca().issue_cert("127.0.0.1", **options)
        return b"".join(each.bytes() for each in leaf.cert_chain_pems), leaf.private_key_pem.bytes()

    def write(self, **options):
        """Puts a new pair in place, and returns its certificate as a client sees it."""
        chain, key = self.issue(**options)
        self.cert.write_bytes(chain)
        self.key.write_bytes(key)
        return first_of(chain)

    def trust(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.authority.configure_trust(context)
        return context


def first_of(chain):
    start, end, _ = chain.decode().partition(ssl.PEM_FOOTER)
    return ssl.PEM_cert_to_DER_cert(start + end)
