from tests.servers.programs import find, run


def make_certificates(folder):
    """Return the file of a new authority, and one with a key and its certificate for 127.0.0.1."""

    def request(name, subject, *arguments):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        new = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "30", "-subj", f"/CN={subject}"]
        run(find("openssl", "openssl"), *new, *files, *arguments, cwd=folder)

    request("ca", "Tokenbus test authority", "-addext", "keyUsage=keyCertSign")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    request("server", "127.0.0.1", "-CA", "ca.crt", "-CAkey", "ca.key", *leaf)
    both = folder / "server.pem"
    both.write_bytes((folder / "server.key").read_bytes() + (folder / "server.crt").read_bytes())
    return folder / "ca.crt", both
