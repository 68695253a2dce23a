import subprocess
import sys

# In a process of its own, since forking one that has threads is unsafe.
FORKS = """
import os
from gateway.scheduling.redis.encryption import encrypt

os.fork()
os.fork()
os.write(1, encrypt(bytes(32), b"", b"")[:12])
"""


def test_forked_processes_do_not_share_nonces():
    written = subprocess.check_output([sys.executable, "-c", FORKS], timeout=60)
    assert len({written[at : at + 12] for at in range(0, len(written), 12)}) == 4
