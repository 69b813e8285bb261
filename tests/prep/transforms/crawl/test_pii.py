from ipaddress import IPv4Address, IPv6Address

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from prep.transforms.crawl.pii import Pii
from tests.support.jobs import prepare, refusal, write_jsonl

mask = Pii(email_replacement="<E>", ipv4_replacement="<4>", ipv6_replacement="<6>").mask


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to jo.o'neil+x@mail.uni-x.co.uk.", "Write to <E>."),
        ("'a@b.org', <C.D@E.COM>;mailto:f@g.io?subject=x", "'<E>', <<E>>;mailto:<E>?subject=x"),
        ("see...josé@müller.de.Thanks", "see...<E>.Thanks"),
        ("John@Example.Co.Uk and иван@почта.рф", "<E> and <E>"),
        ("请联系zhang@qq.com谢谢8.8.8.8。", "请联系<E>谢谢<4>。"),
        ("8.8.8.8", "<4>"),
        ("From 93.184.216.34:80, (1.1.1.1) and http://9.9.9.9/x.", "From <4>:80, (<4>) and http://<4>/x."),
        (
            "whois.com/ip/8.8.4.4 or 8.8.4.0-8.8.4.9, server 8.8.8.8.",
            "whois.com/ip/<4> or <4>-<4>, server <4>.",
        ),
        ("IP-Adresse: 3.5.2.1, 3.5.2.2 or 3.5.2.3", "IP-Adresse: <4>, <4> or <4>"),
        ("From 12.1.2.3, ftp://5.6.7.8 or (5.6.7.9:21)", "From <4>, ftp://<4> or (<4>:21)"),
        ("zlib 1.2.0.1 and 93.184.216.34, then 3.5.2.20", "zlib 1.2.0.1 and <4>, then <4>"),
        ("NAT table: 93.184.216.34, 52.1.9.80; ip.src==52.1.9.80", "NAT table: <4>, <4>; ip.src==<4>"),
        ("version 2.6.32.1 runs on 8.8.8.8", "version 2.6.32.1 runs on <4>"),
        ("[2606:4700:4700::1111]:443 IPv6:2a00:1450:4001:81b::200e: down", "[<6>]:443 IPv6:<6>: down"),
        ("2A00:1450:4001:81B:0:0:0:200E:8080 ::ffff:8.8.8.8", "<6>:8080 ::ffff:<4>"),
    ],
)
def test_addresses_are_replaced(text, expected):
    assert mask(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "version 2.6.32.1, Version: 1.2.3.4; v1.2.3.4 and v. 5.6.7.8",
        "versions 2.6.32.1, 2.6.32.2 and 2.6.32.3",
        'Chrome/120.0.0.0 pkg==4.9.0.80 linux-2.6.32.1.tar Section 4.2.1.3 "version": "1.0.0.1"',
        "Die Datei\n9.5.2.1. Syntax, Abschnitt 9.2.1.4, versión 3.1.1.3, novas-3.1.1.3.tar.gz",
        "Z_RLE (zlib 1.2.0.1), GSM 04.06 5.4.1.4, 第 9.2.1.4 節, on the server:\n11.7.3.2. PAM",
        "1.3.6.1.4.1 999.1.1.1 1.2.3.256 1.000.000.000 1.2.3.4a",
        "10.0.0.1 192.168.1.1 127.0.0.1 255.255.255.0 ::1 fe80::1 fd00:2345:1::5 2001:db8::7:1",
        "12:30:45 2020:10:11 std::vector values[2000::2] 20:1a:06:3c:4d:5e",
        "@user, a@b, react@18.2.0, logo@2x.png, git@github.com:me/x, medium.com/@a.name",
    ],
)
def test_what_only_looks_like_one_is_left_alone(text):
    assert mask(text) == text


@given(st.ip_addresses(), st.sampled_from(["", "at ", "(", "\n"]), st.sampled_from(["", ".", ", x", "/24"]))
def test_an_ip_address_is_replaced_if_python_finds_it_public(address, before, after):
    text = f"{before}{address.exploded}{after}"
    if isinstance(address, IPv4Address):
        assume(max(address.packed) >= 20 and not address.exploded.startswith("192.0.0."))
        assert (mask(text) == f"{before}<4>{after}") == (address.is_global and not address.is_multicast)
    elif isinstance(address, IPv6Address) and address.is_global and address.exploded[0] == "2":
        assert mask(text) == f"{before}<6>{after}"


@given(st.lists(st.sampled_from(["a@b.cc", "8.8.8.8", "2606:4700::1", *"a.@: 1"])).map(" ".join))
def test_masking_twice_changes_nothing(text):
    assert Pii().mask(Pii().mask(text)) == Pii().mask(text)


@pytest.mark.parametrize("unit", ["a", "a.", "@", "a@", "@a.", "1.", ":", "2001:", "-", "1.1.1.1.", "'"])
def test_hostile_text_ends(unit):
    # A quadratic pattern would take hours for these.
    assert mask(f"{unit * 200_000} me@x.org").endswith(" <E>")


def test_a_job_gives_the_same_texts_in_any_order(tmp_path):
    texts = ["a@b.org at 8.8.8.8", "Nothing.", "c@d.org, e@f.org"]
    expected = ["email@example.com at 192.0.2.1", "Nothing.", "email@example.com, email@example.com"]
    for step in (1, -1):
        source = write_jsonl(tmp_path / f"{step}.jsonl", texts[::step])
        assert (
            prepare(source, tmp_path / f"out{step}", "source.transforms=[pii]").documents()
            == expected[::step]
        )
    only_ips = prepare(source, tmp_path / "ips", "source.transforms.pii.emails=false")
    assert only_ips.documents()[2] == "a@b.org at 192.0.2.1"
    assert "would do nothing" in refusal(
        source, tmp_path / "x", "source.transforms.pii={emails:false,ips:false}"
    )
