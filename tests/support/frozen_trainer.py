"""A trainer that stops itself in the middle of `send_weights`."""

import os
import signal
import sys

from rollq import SyncClient
from tests.support.models import make_model


def tensors(kind):
    for index, item in enumerate(make_model(kind, 77).state_dict().items()):
        if index == 9:
            os.kill(os.getpid(), signal.SIGSTOP)
        yield item


if __name__ == "__main__":
    url, queue, kind, version = sys.argv[1:]
    with SyncClient(url, queue) as client:
        client.send_weights(int(version), tensors(kind), host="127.0.0.1", bucket_bytes=100_000)
