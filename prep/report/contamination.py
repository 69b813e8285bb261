"""The report's section on `decontaminate`."""

from collections.abc import Sequence

from prep.filenames import CONTAMINATION
from prep.numerals import share
from prep.output.contamination import Contamination
from prep.report.markup import Markup, section, table, tag

MOST_ITEMS_LISTED = 10


def benchmarks(findings: Sequence[Contamination]) -> Markup:
    rows = [
        (
            each.benchmark,
            tag("span.quiet", "Dropped" if each.dropped else "Only reported"),
            *(
                f"{number:,}"
                for number in (each.documents, each.items, each.items_searched, each.items_found)
            ),
            share(each.items_found, each.items),
        )
        for each in findings
    ]
    items = [(each.benchmark, item["item"], item["documents"]) for each in findings for item in each.found]
    items.sort(key=lambda item: -item[2])
    commonest = [(benchmark, item, f"{times:,}") for benchmark, item, times in items[:MOST_ITEMS_LISTED]]
    return section(
        "Benchmarks in the text",
        "An item is found if a document shares a run of words with it. An item with no distinctive run "
        f"is not searched for. {CONTAMINATION} lists every item that was found.",
        table(["Benchmark", "Overlaps", "Documents", "Items", "Searched", "Found", "Share found"], rows),
        table(["Benchmark", "Most often found", "Documents"], commonest) if commonest else None,
    )
