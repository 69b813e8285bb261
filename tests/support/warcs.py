"""Writing WARC files by hand, without the library that reads them."""

import gzip

ARTICLE = (
    "The river rose in the night and by morning the lower fields were under water. Most of the farmers had "
    "moved their animals to the hill before dark. They have seen floods like this one twice since the new "
    "bridge was built. The council will meet on Friday to decide who pays for the repairs. Until then the "
    "school stays closed and the bus takes a longer road through the woods. Nobody in the village was hurt."
)
"""It passes every filter of recipe=crawl."""


def record(kind, block, content_type="application/http; msgtype=response", url="http://a.test/", **headers):
    block = block.encode() if isinstance(block, str) else block
    fields = {
        "WARC-Type": kind,
        "WARC-Record-ID": f"<urn:test:{url}>",
        "WARC-Date": "2024-05-18T01:58:10Z",
        "WARC-Target-URI": url,
        **{f"WARC-{name.replace('_', '-')}": value for name, value in headers.items()},
        "Content-Type": content_type,
        "Content-Length": len(block),
    }
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"WARC/1.0\r\n{head}\r\n".encode() + block + b"\r\n\r\n"


def response(body, *lines, status="200 OK", content_type="text/html", **more):
    """`lines` are further HTTP headers, and `more` is for `record`."""
    lines = [f"HTTP/1.1 {status}", *([f"Content-Type: {content_type}"] if content_type else []), *lines]
    body = body.encode() if isinstance(body, str) else body
    return record("response", "\r\n".join([*lines, "", ""]).encode() + body, **more)


def page(text):
    return f"<!doctype html><html><body><nav>Home</nav><p>{text}</p><script>let a</script></body></html>"


def by_record(records, level=6):
    return b"".join(gzip.compress(each, level, mtime=0) for each in records)


def crawl(texts):
    """Return a .warc.gz as Common Crawl writes one: a request, a response and metadata for each page."""
    records = [record("warcinfo", "software: none\r\n", "application/warc-fields")]
    for number, text in enumerate(texts):
        url = f"http://site{number}.test/"
        records.append(record("request", "GET / HTTP/1.1\r\n\r\n", "application/http; msgtype=request", url))
        records.append(response(page(text), url=url))
        records.append(record("metadata", "fetchTimeMs: 1\r\n", "application/warc-fields", url))
    return by_record(records)
