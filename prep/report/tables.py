"""The report's tables: what was read and dropped, where the tokens and the time went, and the settings."""

from collections.abc import Iterator, Mapping

import orjson

from prep.layout.splits import split_rule
from prep.numerals import count, elapsed, plural, share, size
from prep.output.manifest import Json, Manifest
from prep.progress import STEP_TITLES
from prep.recipe import SPLITS
from prep.report.markup import Content, Markup, keyed, meter, section, stacked, table, tag

MOST_FILES_LISTED = 10


def documents(manifest: Manifest, reasons: Mapping[str, str]) -> Markup:
    read, kept, dropped = (manifest.documents[key] for key in ("read", "kept", "dropped"))
    outcomes = [("Kept", "Written to the shards", kept)]
    if joined := manifest.documents.get("joined"):
        outcomes.append(("Joined", "Written too, in the document of its repository", joined))
    for name in sorted(dropped, key=dropped.get)[::-1]:
        outcomes.append((name, reasons[name], dropped[name]))
    rows = [
        (keyed(number, name), tag("span.quiet", why), f"{times:,}", share(times, read))
        for number, (name, why, times) in enumerate(outcomes)
    ]
    files = manifest.input["files"]
    outcome = f"{sum(dropped.values()):,} of them were dropped." if dropped else "None was dropped."
    return section(
        "What was read",
        f"{plural(read, 'record')}, from an input of {plural(len(files), 'file')} and "
        f"{size(sum(file['bytes'] for file in files))}. {outcome}",
        stacked({name: times for name, _, times in outcomes}),
        table(["Outcome", "Why", "Documents", "Share"], rows),
        (tag("p.warning", sentence) for sentence in manifest.note_sentences()),
        _input_files(manifest),
    )


def tokens(manifest: Manifest) -> Markup:
    by_split = {"train": manifest.shards("train"), "val": manifest.shards("val")}
    counts = {split: sum(shard.tokens or 0 for shard in by_split[split]) for split in by_split}
    rows = [
        (
            keyed(number, split),
            tag("code", f"{shards[0].name} … {shards[-1].name}" if len(shards) > 1 else shards[0].name),
            f"{len(shards):,}",
            size(sum(shard.bytes for shard in shards)),
            f"{counts[split]:,}",
            share(counts[split], manifest.tokens()),
        )
        for number, (split, shards) in enumerate(by_split.items())
        if shards
    ]
    return section(
        "Where the tokens went",
        _packing(manifest),
        stacked(counts),
        table(["Split", "Files", "Shards", "Size", "Tokens", "Share"], rows),
        _sources(manifest) if manifest.sources else None,
        _trained(manifest),
    )


def _trained(manifest: Manifest) -> Iterator[Markup]:
    if manifest.trained_tokens is None:
        return
    counts = [
        (split, name, source["tokens"].get(split, 0), source["trained_tokens"].get(split, 0))
        for split in SPLITS
        for name, source in manifest.sources.items()
    ] or [(split, "", manifest.tokens(split), manifest.trained_tokens.get(split, 0)) for split in SPLITS]
    rows = [
        (split, name, f"{tokens:,}", f"{trained:,}", share(trained, tokens))
        for split, name, tokens, trained in counts
        if tokens
    ]
    all_tokens = "Tokens, with padding" if manifest.padding_tokens and not manifest.sources else "Tokens"
    yield tag("h3", "Tokens with loss")
    yield table(["Split", "Source" if manifest.sources else "", all_tokens, "Trained", "Share"], rows)


def _packing(manifest: Manifest) -> str:
    if not manifest.row_length:
        return ""
    if manifest.ragged_rows:
        return (
            f"{plural(manifest.ragged_rows, 'row')} of up to {manifest.row_length:,} tokens, with no padding."
        )
    rows = f"{plural(manifest.tokens() // manifest.row_length, 'row')} of {manifest.row_length:,} tokens."
    if padding := manifest.padding_tokens:
        return (
            f"{rows} The splits' counts include {padding:,} of padding ({share(padding, manifest.tokens())})."
        )
    return f"{rows} {plural(manifest.partial_row_tokens, 'token')} did not fill a last row."


def _sources(manifest: Manifest) -> Iterator[Markup]:
    totals = {name: sum(source["tokens"].values()) for name, source in manifest.sources.items()}
    rows: list[list[Content]] = []
    for number, (name, source) in enumerate(manifest.sources.items()):
        counts = source["documents"]
        dropped = ", ".join(f"{times:,} {reason}" for reason, times in counts["dropped"].items())
        numbers = (counts["kept"], *source["tokens"].values(), source["repeated_tokens"])
        rows.append([keyed(number, name), tag("span.quiet", dropped or "none"), *(f"{n:,}" for n in numbers)])
        per_token = manifest.bytes_per_token(name)
        rows[-1] += [f"{per_token:.2f}" if per_token else "", share(totals[name], sum(totals.values()))]
    splits = [f"{split.capitalize()} tokens" for split in next(iter(manifest.sources.values()))["tokens"]]
    head = ["Source", "Dropped", "Documents", *splits, "Repeats in train", "Bytes a token", "Share"]
    yield tag("h3", "By source")
    yield stacked(totals)
    yield table(head, rows)


def _input_files(manifest: Manifest) -> Markup:
    files = sorted(manifest.input["files"], key=lambda file: -file["bytes"])
    rows = [
        (tag("code", file["name"]), file["source"], size(file["bytes"])) for file in files[:MOST_FILES_LISTED]
    ]
    title = "The input files" if len(rows) == len(files) else f"The {len(rows)} largest input files"
    head = ["File", "Source" if manifest.sources else "", "Size"]
    return tag("details", tag("summary", title), table(head, rows))


def times(manifest: Manifest, run: Json) -> Markup:
    seconds = {name: run["seconds"][name] for name in STEP_TITLES | run["seconds"] if name in run["seconds"]}
    total = sum(seconds.values())
    lead = f"{elapsed(total)}, {'on Ray' if run['execution']['mode'] == 'ray' else 'in one process'}"
    if reused := run["parts_reused"]:
        lead += f". An earlier run had encoded {reused:,} of the {reused + run['parts_encoded']:,} parts"
    elif manifest.shards() and total:
        lead += f": {count(manifest.tokens() / total)} tokens a second"
    if by_reference := run["text_bytes_by_reference"]:
        lead += (
            f". The reference engine encoded {share(by_reference, run['text_bytes_in_parts'])} of the text"
        )
    rows = [
        (STEP_TITLES.get(name, name), meter(each, max(seconds.values())), elapsed(each), share(each, total))
        for name, each in seconds.items()
    ]
    return section("Where the time went", f"{lead}.", table(["Step", "", "Time", "Share"], rows))


def settings(manifest: Manifest) -> Markup:
    recipe = orjson.dumps(manifest.stored_recipe, option=orjson.OPT_INDENT_2).decode()
    return section(
        "How it was made",
        "",
        tag("dl", ((tag("dt", name), tag("dd", value)) for name, value in _main_settings(manifest))),
        tag("details", tag("summary", "The whole recipe"), tag("pre", recipe)),
    )


def _main_settings(manifest: Manifest) -> Iterator[tuple[str, str]]:
    recipe, tokenizer = manifest.recipe, manifest.tokenizer
    yield "Tokenizer", f"{tokenizer['name'] or 'your own'}, {tokenizer['id_limit']:,} ids"
    yield "Its sha256", tokenizer["sha256"]
    if trained_on := manifest.bpe_training:
        yield "Its split rule", recipe.train_tokenizer.split
        texts = (f"{size(each['text_bytes'])} of {each['name'] or 'text'}" for each in trained_on["sources"])
        yield "Trained on", ", ".join(texts)
    for name, commit in (manifest.input["commits"] or {}).items():
        yield "Data set", f"{name} at {commit}"
    if manifest.shards():
        frame = ", ".join(map(str, [*tokenizer["before"], "document", *tokenizer["after"]]))
        yield "Frame of plain text" if manifest.has_loss_masks else "Frame", frame
        shuffle, split = recipe.shuffle, recipe.split
        yield "Shuffle", "none" if shuffle.mode == "none" else f"{shuffle.mode}, seed {shuffle.seed}"
        dedup = recipe.dedup
        bands = f", {dedup.bands} bands of {dedup.rows}, word {dedup.ngram}-grams"
        yield "De-duplication", dedup.mode + (bands if dedup.mode == "minhash" else "")
        if earlier := manifest.input.get("after"):
            held = plural(sum(each["documents"] for each in earlier), "document")
            yield "After", f"{plural(len(earlier), 'earlier output')}, with {held}"
        key = next(iter(split_rule(split).keys), None)
        yield "Split", split.mode + (f", {key} = {getattr(split, key):,}" if key else "")
        budgets = [
            f"{key} = {n:,}" for key in ("tokens", "train_tokens") if (n := getattr(recipe.budget, key))
        ]
        yield "Budget", ", ".join(budgets) or "none"
        yield "Packing", recipe.pack.mode
    if others := [file for file in manifest.files if not file.split and file.name.endswith(".npy")]:
        yield "Also written", ", ".join(f"{file.name} ({size(file.bytes)})" for file in others)
