import logging
from urllib.request import urlopen

import pytest


@pytest.fixture(scope="module")
def s3():
    """Moto's S3 on loopback: a client, and the options that lead a URI there."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "127.0.0.1:{1}".format(*server.get_host_and_port())
    # What moto holds outlives its server.
    urlopen(f"http://{endpoint}/moto-api/reset", data=b"", timeout=30).close()
    client = boto3.client("s3", endpoint_url=f"http://{endpoint}", region_name="us-east-1")
    client.create_bucket(Bucket="bucket")
    yield client, f"?scheme=http&region=us-east-1&endpoint_override={endpoint}"
    server.stop()
