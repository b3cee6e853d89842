import signal
import socket
import sys

from tests.servers.base import Server, fresh_name
from tests.servers.hosts import Process


class S3(Server):
    """moto, which keeps its objects in memory: `frozen()` gives an outage that loses none."""

    variable = "TOKENBUS_TEST_S3"

    def __init__(self):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        """The variables that point an S3 client at this server and at nothing else."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "test-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret",
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def process(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        return Process(command, self.folder, signal.SIGTERM)

    container = process  # it is a Python package, and needs no image

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port), timeout=5).close()

    def client(self):
        import boto3

        keys = {"aws_access_key_id": "test-key", "aws_secret_access_key": "test-secret"}
        return boto3.client("s3", endpoint_url=self.url, region_name="us-east-1", **keys)

    def create_bucket(self):
        """Make an empty bucket and return its URL."""
        name = fresh_name()
        self.client().create_bucket(Bucket=name)
        return f"s3://{name}"
