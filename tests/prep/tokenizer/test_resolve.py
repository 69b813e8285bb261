"""Names, frames and added tokens, on small tokenizers made here."""

import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, processors

from prep.errors import UserError
from prep.recipe import TokenizerSettings
from prep.tokenizer.forgebpe.encoder import ForgeEngine
from prep.tokenizer.forgebpe.model import Model
from prep.tokenizer.resolve import resolve_tokenizer, resolve_trained
from tests.support.forgebpe import arrow
from tests.support.material import ROOT
from tests.support.tokenizer_files import small_tokenizer, tokenizer_files, write_files

FORGE_MODEL = Model((tuple(b"ab"), (256, 99))).serialise()


def resolve(name, **settings):
    return resolve_tokenizer(TokenizerSettings(str(name), **settings))


def reference(spec):
    return Tokenizer.from_buffer(spec.definition.data)


@pytest.fixture
def folder(tmp_path):
    return lambda tokenizer, **configs: write_files(tmp_path / "mine", tokenizer_files(tokenizer, **configs))


@pytest.mark.parametrize(
    ("configs", "eos"),
    [
        ({"tokenizer_config": {"eos_token": "<a>"}, "config": {"eos_token_id": 5}}, 4),
        ({"tokenizer_config": {"eos_token": {"__type": "AddedToken", "content": "<b>"}}}, 5),
        ({"tokenizer_config": {"eos_token": "<a>"}, "special_tokens_map": {"eos_token": "<b>"}}, 5),
        (
            {
                "tokenizer_config": {"eos_token": "<a>", "added_tokens_decoder": {}},
                "special_tokens_map": {"eos_token": "<b>"},
            },
            4,
        ),
        ({"tokenizer_config": {"eos_token": None}, "config": {"eos_token_id": 5}}, 5),
        ({"config": {"eos_token_id": [5, 4]}}, 5),
        ({"config": {"eos_token_id": 4, "time_step_limit": [0, float("inf")]}}, 4),
        ({"config": {"eos_token_id": None, "text_config": {"eos_token_id": 4}}}, 4),
        ({"config": {"eos_token_id": 50256}}, 6),
        ({}, 6),
    ],
)
def test_the_eos_comes_from_the_config_files_then_the_model_then_its_spelling(folder, configs, eos):
    assert resolve(folder(small_tokenizer("<a>", "<b>", "</s>"), **configs)).after == (eos,)


@pytest.mark.parametrize("special", [(), ("</s>", "<|endoftext|>")], ids=["none", "two"])
def test_without_a_lone_end_token_only_frames_that_need_one_ask_for_it(folder, special):
    path = folder(small_tokenizer(*special))
    for frame in ("eos", "bos", "both"):
        with pytest.raises(UserError, match=rf"tokenizer\.frame={frame} needs .* Set tokenizer\.[eb]os"):
            resolve(path, frame=frame)
    assert resolve(path, frame="none").after == resolve(path, frame="tokenizer").after == ()
    assert resolve(path, frame="bos", bos="two").before == (2,)


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"frame": "eos"}, (), (5,)),
        ({"frame": "bos"}, (4,), ()),
        ({"frame": "both"}, (4,), (5,)),
        ({"frame": "none"}, (), ()),
        ({"frame": "tokenizer"}, (4, 1), (5,)),
        ({"frame": "both", "bos": 0, "eos": "three"}, (0,), (3,)),
        ({"eos": "<new>", "add_tokens": ("<new>",)}, (), (6,)),
    ],
)
def test_frames_take_no_token_twice_from_a_post_processor(folder, settings, before, after):
    tokenizer = small_tokenizer("<s>", "</s>")
    template = processors.TemplateProcessing(
        "<s> one $A </s>", special_tokens=[("<s>", 4), ("one", 1), ("</s>", 5)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    spec = resolve(folder(tokenizer, tokenizer_config={"bos_token": "<s>"}), **settings)
    assert (spec.before, spec.after) == (before, after)


def test_the_eos_stands_in_for_a_missing_bos_but_not_beside_itself(folder):
    path = folder(small_tokenizer("</s>"))
    assert resolve(path, frame="bos").before == (4,)
    with pytest.raises(UserError, match=r"Set tokenizer\.bos .*\(it has </s>\)"):
        resolve(path, frame="both")


def test_a_post_processor_that_repeats_the_text_is_no_frame(folder):
    tokenizer = small_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A $A")
    with pytest.raises(UserError, match="drops or repeats"):
        resolve(folder(tokenizer), frame="tokenizer")


def test_the_id_limit_covers_a_frame_beyond_the_vocabulary(folder):
    tokenizer = small_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A <x>", special_tokens=[("<x>", 70_000)])
    assert resolve(folder(tokenizer), frame="tokenizer").id_limit == 70_001


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eos": "<|endoftxt|>"}, r"tokenizer\.eos: .* Did you mean <\|endoftext\|>\?"),
        ({"eos": 5}, r"tokenizer\.eos=5: no token has this id; the largest is 4"),
        ({"bos": -1, "frame": "none"}, r"tokenizer\.bos=-1"),
        ({"add_tokens": ("",)}, r"tokenizer\.add_tokens holds an empty token"),
        ({"revision": "main"}, r"tokenizer\.revision is for a Hub id"),
    ],
)
def test_wrong_settings_are_refused(folder, settings, message):
    with pytest.raises(UserError, match=message):
        resolve(folder(small_tokenizer("<|endoftext|>")), **settings)


tokens = st.lists(st.sampled_from(["<a>", "<b>", "<c>", "<d>", "one", "three"]), max_size=4)


@given(own=tokens, added=tokens, last_id=st.sampled_from([3, 20]))
def test_added_tokens_get_the_ids_that_the_library_gives(tmp_path_factory, own, added, last_id):
    words = {"[UNK]": 0, "one": 1, "two": 2, "three": last_id}
    files = tokenizer_files(small_tokenizer(*own, words=words))
    library = Tokenizer.from_buffer(files["tokenizer.json"])
    library.add_special_tokens(added)
    spec = resolve(write_files(tmp_path_factory.mktemp("t"), files), frame="none", add_tokens=tuple(added))
    assert reference(spec).get_vocab() == library.get_vocab()
    assert spec.special_tokens == {token: library.token_to_id(token) for token in own + added}
    assert spec.id_limit == max(library.get_vocab().values()) + 1


def test_an_added_token_never_shares_an_id_across_a_gap(folder):
    path = folder(small_tokenizer(words={"[UNK]": 0, "one": 1, "two": 3}))
    spec = resolve(path, frame="none", add_tokens=("<a>",))
    assert reference(spec).encode("two <a>").ids == [3, 4]
    assert spec.special_tokens == {"<a>": 4}


@pytest.mark.parametrize(
    ("special", "configs", "added"),
    [
        ((), {}, {"<|pad|>": 4, "<x>": 5}),
        ((), {"config": {"pad_token_id": 0}}, {"<|pad|>": 4, "<x>": 5}),
        (("<p>",), {"tokenizer_config": {"pad_token": "<p>"}}, {"<p>": 4, "<x>": 5}),
        (("<pad>",), {}, {"<pad>": 4, "<x>": 5}),
        (("<pad>",), {"tokenizer_config": {"pad_token": None}}, {"<pad>": 4, "<|pad|>": 5, "<x>": 6}),
    ],
)
def test_a_pad_token_is_added_first_and_only_where_there_is_none(folder, special, configs, added):
    spec = resolve(
        folder(small_tokenizer(*special), **configs), frame="none", pad="<|pad|>", add_tokens=("<x>",)
    )
    assert spec.special_tokens == added


def test_nothing_but_the_text_decides_the_ids(folder):
    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=1.0))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    assert reference(resolve(folder(tokenizer), frame="none")).encode("aaaaaa").ids == [1, 1, 1]


def test_an_added_token_that_is_not_special_is_no_control_token(folder):
    tokenizer = small_tokenizer("</s>")
    tokenizer.add_tokens([AddedToken("<b>")])
    spec = resolve(folder(tokenizer))
    assert (spec.special_tokens, spec.id_limit) == ({"</s>": 4}, 6)


def test_a_file_is_read_with_the_config_beside_it_wherever_it_lies(folder, tmp_path, monkeypatch):
    path = folder(small_tokenizer("<a>"), tokenizer_config={"eos_token": "<a>", "model_max_length": 77})
    spec = resolve(path)
    assert (spec.name, spec.after, spec.max_length) == (None, (4,), 77)
    assert pickle.loads(pickle.dumps(spec)) == spec
    (path / "tokenizer.json").rename(path / "Mes Données.json")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve("~/mine/Mes Données.json") == spec


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./mien", r"there is no file or folder \./mien\. Did you mean mine\?"),
        ("mine/tokeniser.json", r"there is no file or folder .* Did you mean tokenizer\.json\?"),
        ("tok4096.model", "there is no file or folder tok4096.model"),
        ("/no/such/place", "there is no file or folder"),
        ("~nobody-has-this-name/x", "there is no file or folder"),
        ("ftp://localhost/tokenizer.json", "is a URI"),
        (".", r"holds no tokenizer\.json .* Did you mean mine\?"),
        ("mine/config.json", r"is not a tokenizer\.json"),
        ("tiktoken:cl100k", r"Did you mean cl100k_base\?"),
        ("", "is empty"),
    ],
)
def test_a_wrong_name_is_refused(folder, tmp_path, monkeypatch, name, message):
    folder(small_tokenizer(), config={"model_type": "gpt2"})
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=rf"^tokenizer\.name.*{message}"):
        resolve(name)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("tokenizer.json", b'{"model": {', r"tokenizer\.json is not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", b'{"model": {"vocab": {}}, "normalizer": {"type": "New"}}', "cannot load"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": "b"}}}', "cannot load"),
        ("tokenizer.json", b'{"model": {"type": "New", "vocab": {"a": 0}}}', "cannot load"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0, "b": null}, "merges": []}}', "cannot load"),
        ("tokenizer.json", b'{"model": {"type": "Unigram", "vocab": [["a", 0.0], "b"]}}', "cannot load"),
        ("added_tokens.json", b'{"<x>": [5]}', "declare a token in an unknown form"),
        ("tokenizer_config.json", b'{"chat_template": "\\ud800"}', "not valid JSON"),
        ("tokenizer_config.json", b"[]", r"tokenizer_config\.json holds no JSON object"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "declare a token in an unknown form"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02", "is a damaged SentencePiece model"),
        ("tok.model", b"forgebpe v1\n257\n256 1\n", r"tok\.model, line 3"),
    ],
)
def test_a_broken_file_is_named(folder, name, data, message):
    path = write_files(folder(small_tokenizer("</s>")), {name: data})
    with pytest.raises(UserError, match=rf"^tokenizer\.name.*{message}"):
        resolve(path / name if name.endswith(".model") else path)


def test_a_post_processor_that_panics_is_explained(folder):
    tokenizer = small_tokenizer("</s>")
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 4)])
    file = folder(tokenizer) / "tokenizer.json"
    stated = json.loads(file.read_bytes())
    stated["post_processor"]["special_tokens"] = {}
    file.write_text(json.dumps(stated))
    with pytest.raises(UserError, match="the post-processor fails"):
        resolve(file, frame="tokenizer")


@pytest.mark.parametrize(
    ("settings", "frame", "special"),
    [
        ({"frame": "none"}, ((), ()), {}),
        ({"frame": "tokenizer"}, ((), ()), {}),
        ({"frame": "eos"}, ((), (258,)), {"<|endoftext|>": 258}),
        ({"frame": "bos"}, ((258,), ()), {"<|endoftext|>": 258}),
        ({"frame": "eos", "eos": 10}, ((), (10,)), {}),
        ({"frame": "eos", "eos": 258}, ((), (258,)), {"<|endoftext|>": 258}),
        (
            {"frame": "both", "bos": "<s>", "add_tokens": ("<s>",)},
            ((259,), (258,)),
            {"<|endoftext|>": 258, "<s>": 259},
        ),
    ],
)
def test_forgebpe_gains_an_end_token_only_for_a_frame(settings, frame, special):
    spec = resolve_trained(FORGE_MODEL, TokenizerSettings(None, **settings))
    assert ((spec.before, spec.after), spec.special_tokens) == (frame, special)
    assert spec.id_limit == 258 + len(special)
    encoded = ForgeEngine(spec.definition).encode(arrow(["abc" + "".join(special)]), control=True)
    assert encoded.tokens.tolist() == [257, *special.values()]


def test_a_forgebpe_file_resolves_as_the_same_model_just_trained(tmp_path):
    write_files(tmp_path, {"mine.model": b"forgebpe v1\r\n258\r\n257 256 99\r\n256 97 98"})
    spec = resolve(tmp_path / "mine.model")
    assert spec == resolve_trained(FORGE_MODEL, TokenizerSettings(None))
    assert spec.files["tok258.model"] == FORGE_MODEL


def test_an_ordinary_forgebpe_token_cannot_be_made_special():
    with pytest.raises(UserError, match=r"tokenizer\.add_tokens: 'abc' is an ordinary token"):
        resolve_trained(FORGE_MODEL, TokenizerSettings(None, add_tokens=("abc",)))


def test_the_saved_config_keeps_what_a_trainer_needs_and_no_path_or_secret(folder):
    config = {
        "eos_token": "</s>",
        "model_max_length": 77,
        "extra_special_tokens": {"image_token": "<image>"},
        "tokenizer_class": "MyTokenizer",
        "auto_map": {"AutoTokenizer": ["mine.MyTokenizer", None]},
        "name_or_path": "/home/me/tokenizer",
        "use_auth_token": "hf_secret",
        "token": "hf_secret",
    }
    path = write_files(
        folder(small_tokenizer("</s>"), tokenizer_config=config), {"chat_template.jinja": b"hi"}
    )
    spec = resolve(path, pad="<|pad|>", padding_side="left", add_tokens=("<x>",))
    assert json.loads(spec.files["tokenizer/tokenizer_config.json"]) == {
        "additional_special_tokens": ["<x>"],
        "chat_template": "hi",
        "eos_token": "</s>",
        "image_token": "<image>",
        "model_max_length": 77,
        "pad_token": "<|pad|>",
        "padding_side": "left",
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    assert b"hf_secret" not in b"".join(spec.files.values())


def test_resolving_imports_nothing_heavy(folder):
    script = (
        "import sys; from prep.tokenizer.resolve import *; "
        "resolve_tokenizer(TokenizerSettings(sys.argv[1], add_tokens=('<x>',))); "
        "print(*{'torch', 'transformers', 'numba'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, folder(small_tokenizer("</s>"))]
    assert subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout.strip() == b""


def test_the_folder_of_a_forgebpe_model_points_to_the_file(tmp_path):
    (tmp_path / "tok256.model").write_text("forgebpe v1\n256\n")
    with pytest.raises(UserError, match=r"Did you mean .*/tok256\.model\?"):
        resolve_tokenizer(TokenizerSettings(str(tmp_path)))


@pytest.mark.parametrize("name", ["gpt2-merges.txt", "vocab.bpe", "spiece.vocab"])
def test_a_part_of_a_tokenizer_is_not_called_damaged(tmp_path, name):
    (tmp_path / name).write_text("#version: 0.2\n")
    with pytest.raises(UserError, match="Name the folder that holds it"):
        resolve_tokenizer(TokenizerSettings(str(tmp_path / name)))
