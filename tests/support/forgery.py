"""Outputs as a faulty writer would leave them: wrong, though every size and hash agrees with the manifest."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.jobs import sha256, shardmill


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    edit(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def reseal(folder):
    def edit(manifest):
        for file in manifest["files"]:
            data = (folder / file["name"]).read_bytes()
            file |= {"bytes": len(data), "sha256": sha256(data)}

    edit_manifest(folder, edit)


def forge_tokens(folder, name, changes):
    """Set tokens of a raw uint16 shard, by their offsets."""
    tokens = np.fromfile(folder / name, np.uint16)
    tokens[list(changes)] = list(changes.values())
    tokens.tofile(folder / name)
    reseal(folder)


def forge_rows(folder, name, edit):
    """Change the list of a parquet file's rows."""
    table = pq.read_table(folder / name)
    edit(rows := table.to_pylist())
    pq.write_table(pa.Table.from_pylist(rows, table.schema), folder / name)
    reseal(folder)


def faults(folder, *flags):
    """Return what `shardmill verify` says of each bad file."""
    result = shardmill("verify", folder, *flags)
    found = dict(line.split(": ", 1) for line in result.err.splitlines()[:-1])
    assert result.code == bool(found), result
    return found


def assert_faults(found, expected):
    assert found.keys() == expected.keys(), found
    assert all(expected[name] in found[name] for name in expected), found
