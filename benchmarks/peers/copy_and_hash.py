"""The least that converting shards can cost: each is read once, hashed and written, on all cores.

python copy_and_hash.py FOLDER OUTPUT
"""

import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

folder, output = map(Path, sys.argv[1:])


def copy(shard: Path) -> str:
    digest = hashlib.sha256()
    with shard.open("rb") as source, (output / shard.name).open("wb") as target:
        while data := source.read(1 << 20):
            digest.update(data)
            target.write(data)
        target.flush()
        os.fsync(target.fileno())
    return digest.hexdigest()


output.mkdir()
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
    print(*threads.map(copy, sorted(folder.glob("*.bin"))), sep="\n")
