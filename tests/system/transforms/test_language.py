"""A language model in a bucket, on a node that has to fetch it, and after a kill."""

from prep.cache import cache_folder
from prep.output.lease import LEASE
from tests.support import gate
from tests.support.cluster import NODE, running_cluster
from tests.support.fasttext_models import train
from tests.support.jobs import Output, job_arguments, prepare, prose, refusal, sha256, write_jsonl
from tests.support.processes import start, wait_until

ENGLISH = prose(200)
GERMAN = [f"Die Mühle {number} steht am Fluss, und ihr Rad dreht sich." for number in range(200)]


def test_a_job_that_was_killed_goes_on_with_a_node_that_fetches_the_model_itself(tmp_path, s3, monkeypatch):
    held, texts = (
        gate.Gate(tmp_path / "gate"),
        [text for pair in zip(ENGLISH, GERMAN, strict=True) for text in pair],
    )
    examples = [*zip(["en", "de"] * 20, texts, strict=False), *[("en", held.document)] * 10]
    model, uri = train(tmp_path / "lid.bin", examples), f"{s3.new_folder()}/lid.bin"
    source = write_jsonl(tmp_path / "a.jsonl", [*texts[:200], held.document, *texts[200:]])
    language = f"source.transforms.language={{keep:en,model:'{s3.upload(model, uri)}'}}"
    settings, out = [language, gate.SETTING, "source.block_bytes=10k"], tmp_path / "out"

    process = start(*job_arguments(source, out, *settings))
    wait_until(held.visitors, process)
    process.kill()
    process.wait()
    held.open()
    (out / LEASE).unlink()  # Or the next run would wait for it to expire.

    # The node's cache has the compiled code, but no downloads. Only the node has a CPU.
    (cache := tmp_path / "cache").mkdir()
    for name in {path.name for path in cache_folder().iterdir()} - {"files"}:
        (cache / name).symlink_to(cache_folder() / name)
    with running_cluster(agents=False, num_cpus=0) as cluster:
        with monkeypatch.context() as patch:
            patch.setenv("SHARDMILL_CACHE", str(cache))
            cluster.add_node(num_cpus=1, **NODE)
        result = cluster.shardmill(*job_arguments(source, out, *settings, "execution.mode=ray"))
    assert result.code == 0, result.err
    assert (cache / "files" / sha256(model.read_bytes())).read_bytes() == model.read_bytes()
    assert Output(out).documents() == [*ENGLISH[:100], held.document, *ENGLISH[100:]]
    assert Output(out).hashes() == prepare(source, tmp_path / "whole", *settings).hashes()

    s3.upload(train(tmp_path / "other.bin", examples[:20]), uri)
    assert "another job" in refusal(source, out, *settings)
