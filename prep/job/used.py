"""For `shardmill plan`: how much of a source the earlier outputs of `after` seem to have used.

A sample cannot tell, since it is the start of each block, and so is what an earlier budget took. This goes by
the manifests instead. It finds an input again by its files' sizes, and foresees no other copies.
"""

from collections import Counter

from prep.parts.receipt import Counts
from prep.resolve.sources import ResolvedSource
from prep.resolve.step import Job


def used_tokens(job: Job, source: ResolvedSource, sample: Counts) -> float:
    sizes, used = Counter(file.entry.size for file in source.input.files), 0.0
    for output in job.earlier:
        manifest, scale = output.manifest, 1.0
        if manifest.tokenizer["sha256"] != job.tokenizer.definition.sha256:
            scale = manifest.text_bytes / manifest.text_tokens() * sample.tokens / max(1, sample.text_bytes)
        for name in output.manifest.source_names:
            its_sizes = Counter(file["bytes"] for file in manifest.input["files"] if file["source"] == name)
            if not its_sizes <= sizes:
                continue
            tokens, val = manifest.text_tokens(), manifest.tokens("val")
            if name is not None:
                by_split = manifest.sources[name]["tokens"]
                tokens, val = (
                    sum(by_split.values()) - manifest.sources[name]["repeated_tokens"],
                    by_split.get("val", 0),
                )
            has_validation = source.rule.makes_validation or any(
                block.split == "val" for block in source.blocks
            )
            used += scale * (tokens - val if has_validation else tokens)
    return used
