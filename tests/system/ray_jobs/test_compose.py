import pytest
import yaml

from prep.errors import UserError
from prep.recipe import Execution, Recipe
from prep.schema import build, key_types
from ray_jobs.config import CONF, recipes
from ray_jobs.config.compose import compose
from tests.support.jobs import shardmill


def settings(*overrides):
    (only,) = compose(["source.path=in", *overrides])
    return only


def message(*arguments):
    with pytest.raises(UserError) as error:
        compose(arguments)
    return str(error.value)


def test_config_yaml_holds_every_key():
    config = yaml.safe_load((CONF / "config.yaml").read_text())
    for key in key_types():
        group = config
        for name in key.split("."):
            assert name in group, key
            group = group[name]


def test_config_yaml_and_the_dataclasses_have_the_same_defaults():
    (settings,) = compose([])
    assert (settings.recipe, settings.execution) == (Recipe(), Execution()) == build({})


@pytest.mark.parametrize("name", recipes())
def test_every_recipe_fits_the_schema_and_says_what_it_is(name):
    assert settings(f"recipe={name}").execution.output_uri == f"out/{name}"
    assert f"{recipes()[name]}\n" in shardmill("recipes").out
    assert len(recipes()[name]) > 20


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("3.2e9", 3_200_000_000),
        ("100_000_000", 10**8),
        ("100,000,000", 10**8),
        ("100M", 10**8),
        ("2.05B", 2_050_000_000),
        ("1.1k", 1100),
        ("15T", 15 * 10**12),
        ("100MiB", 100 << 20),
        ("5MB", 5 * 10**6),
        ("null", None),
    ],
)
def test_counts_are_taken_as_people_type_them(typed, meant):
    assert settings(f"budget.tokens={typed}").recipe.budget.tokens == meant


@pytest.mark.parametrize("typed", ["0", "-5", "1.5", "lots", "1e99", "true", "10Q", "nan", ""])
def test_other_counts_are_refused(typed):
    assert "budget.tokens=" in message("source.path=in", f"budget.tokens={typed}")


@pytest.mark.parametrize(
    "path",
    [
        "s3://b/date=2024/x",
        "My Données (1).csv",
        "a,b.txt",
        "~/x",
        "2024_01",
        "1e5",
        "true",
        "[a]b/*.txt",
        "it's",
        "a\\",
        "{a}",
    ],
)
def test_ordinary_paths_just_work(path):
    job = settings(f"source.path={path}", f"output.uri={path}", f"source.revision={path}")
    assert (job.recipe.source.path, job.execution.output_uri, job.recipe.source.revision) == (
        (path,),
        path,
        path,
    )


def test_an_interpolation_can_be_escaped():
    assert settings(r"source.path=a\${b}").recipe.source.path == ("a${b}",)


def test_lists_keep_their_order_and_take_hydras_quotes_too():
    paths = settings("source.path=[z (1).txt, s3://b/d=1/a,'x,y',2024_01]").recipe.source.path
    assert paths == ("z (1).txt", "s3://b/d=1/a", "x,y", "2024_01")
    assert settings("source.path='a b'").recipe.source.path == ("a b",)


def test_a_token_is_text_or_an_id():
    tokenizer = settings(
        "tokenizer.eos=<|im_end|>", "tokenizer.bos=2", "tokenizer.add_tokens=[<a>,<|b|>]"
    ).recipe.tokenizer
    assert (tokenizer.eos, tokenizer.bos, tokenizer.add_tokens) == ("<|im_end|>", 2, ("<a>", "<|b|>"))


def test_naming_a_source_replaces_all_of_the_recipes_own():
    assert settings("recipe=tinystories").recipe.source.val_path == ()
    assert settings("source.val_path=v", "recipe=tinystories").recipe.source.val_path == ("v",)
    assert settings("recipe=speedrun").recipe.source.dataset is None
    for recipe in ("text", "speedrun", "tinystories"):
        source = compose([f"recipe={recipe}", "source.dataset=a/b"])[0].recipe.source
        assert (source.dataset, source.config, source.path, source.val_path) == ("a/b", None, (), ())


def test_speedruns_validation_is_one_shards_worth():
    sizes = [
        settings("recipe=speedrun", f"output.shard_tokens={size}").recipe.split.val_tokens
        for size in ("5M", "null")
    ]
    assert sizes == [5_000_000, 100_000_000]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("budget.tokns=1", "Did you mean budget.tokens?"),
        ("+output.shard_token=1", "Did you mean output.shard_tokens?"),
        ("workers=2", "Did you mean execution.workers?"),
        ("recipie=demo", "Did you mean recipe?"),
        ("recipe=speedrn", "Did you mean speedrun?"),
        ("split.mode=haed", "Did you mean head?"),
        ("split.fraction=5", "from 0 to 1"),
        ("mask.enabled=maybe", "true or false"),
        ("output=out", "output is a group"),
        ("corpus.txt", "source.path=corpus.txt"),
        ("split.every=[1", "cannot be read"),
        ("output.uri=${nowhere}", "nowhere"),
        ("source.dataset=a/b", "Choose one"),
        ("recipe=null", "Write recipe=NAME"),
        ("recipe=[crawl,tokenizer]", "list them under `defaults`"),
        ("~recipe", "Write recipe=NAME"),
        ("recipe=dir/papers.yaml", "--config-dir DIR"),
        ("--output.uri=x", "Write output.uri=VALUE"),
        ("--recipe", "Write recipe=VALUE"),
        ("source.path=", "source.path is empty"),
        ("source.val_path=", "source.val_path is empty"),
        ("output.uri=", "output.uri is empty"),
        ('source.filter.min={"score":4}', "take no quotes, as in {name:4}"),
        ("source.filter.min.meta.score=high", "source.filter.min.meta.score=high is not valid"),
        ("mixture.web.text_colum=a", "mixture.web.text_colum is not a key. Did you mean mixture.web.text_c"),
        ("mixture.web.wieght=1", "Did you mean mixture.web.weight?"),
        ("mixture.web={weight:1,filter:{mni:1}}", "mixture.web.filter.mni is not a key"),
        ("mixture.web={weight:1,filter:1}", "mixture.web.filter is a group"),
        ("mixture.web={weight:1,on_error:skp}", "mixture.web.on_error=skp is not valid"),
    ],
)
def test_a_mistake_gets_its_cause_and_the_remedy(override, said):
    assert said in message("source.path=in", override)


@pytest.mark.parametrize("name", ["text", "ircoder"])
def test_a_recipe_with_no_source_of_its_own_asks_for_one(name):
    result = shardmill("prepare", f"recipe={name}")
    assert (result.code, "Set source.path" in result.err) == (2, True)


def test_a_users_own_recipe(tmp_path):
    (tmp_path / "recipe").mkdir()
    recipe = tmp_path / "recipe/mine.yaml"
    recipe.write_text(
        "# @package _global_\n# Mine.\ndefaults: [speedrun, _self_]\nbudget:\n  tokens: 3.2e9\n"
    )
    job = settings("recipe=mine", "--config-dir", str(tmp_path), "output.digits=2").recipe
    assert (job.budget.tokens, job.output.format, job.output.digits) == (3_200_000_000, "llmc", 2)
    assert "Mine." in shardmill("recipes", "--config-dir", tmp_path).out
    mistakes = {
        "# @package _global_\nbudget: {token: 1}": "Did you mean budget.tokens?",
        "# @package _global_\nsource: {split: 2024_01}": "put it in quotes",
        "# @package _global_\nsplit:\n  every: ${nowhere}": "split.every",
        "# @package _global_\nbudget.tokens: 1": "write budget.tokens as nested keys",
        "# @package _global_\n# Café": "Save it as UTF-8",
        "budget: {tokens: 1}": "# @package _global_",
        "# @package _global_\nbudget: {": "mine.yaml",
    }
    for text, said in mistakes.items():
        recipe.write_text(text, "latin-1")
        assert shardmill("recipes", "--config-dir", tmp_path).code == 0
        assert said in message("source.path=in", "recipe=mine", f"--config-dir={tmp_path}")


def test_a_users_recipe_is_never_passed_over_in_silence(tmp_path):
    assert "There is no folder" in shardmill("recipes", "--config-dir", tmp_path).err
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/gemma.yaml").write_text("# @package _global_\noutput: {format: raw}")
    assert f"{tmp_path}/recipe/gemma.yaml has the name" in message("recipe=gemma", f"--config-dir={tmp_path}")
    assert settings("recipe=gemma", f"--config-dir={CONF}").recipe.output.format == "npy"


def test_whole_numbers_take_units_but_tokens_do_not():
    recipe = settings("source.filter.max_characters=100k", "tokenizer.eos=1k", "tokenizer.bos='7'").recipe
    assert (recipe.source.filter.max_characters, recipe.tokenizer.eos) == (100_000, "1k")
    assert recipe.tokenizer.bos == "7"


@pytest.mark.parametrize(
    "override", ["source.filter.min={}", "source.filter.min.int_score=null", "~source.filter.min.int_score=3"]
)
def test_a_recipes_mapping_can_be_emptied(override):
    assert settings("recipe=fineweb_edu", override).recipe.source.filter.min == {}


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        (["source.filter.min={int_score:4}"], {"int_score": 4}),
        (["source.filter.min={a: 1, meta.b: 2, meta: {c: 3}}"], {"a": 1, "meta.b": 2, "meta.c": 3}),
        (["source.filter.min.a=1", "source.filter.min.a.b=2"], {"a": 1, "a.b": 2}),
        (["source.filter.min.spans.en-US.0.2=0.5"], {"spans.en-US.0.2": 0.5}),
        (["source.filter.min.Review Score=1,000"], {"Review Score": 1000}),
        (["recipe=fineweb_edu", "source.filter.min={score:4}"], {"int_score": 3, "score": 4}),
        (["--multirun", "source.filter.min.meta.score=3"], {"meta.score": 3}),
    ],
)
def test_a_mapping_is_given_whole_or_by_entries_whose_names_may_have_dots(overrides, meant):
    assert settings(*overrides).recipe.source.filter.min == meant


def test_other_mappings_and_those_of_a_mixture_take_such_names_too():
    overrides = ["weight=1", "filter.none_of.meta.set=[a b,007]", "template.cases.v1.0={a.b}: {c}"]
    (web,) = compose([f"mixture.web.{each}" for each in overrides])[0].recipe.mixture
    assert web.source.filter.none_of == {"meta.set": ("a b", "007")}
    assert web.source.template.cases == {"v1.0": "{a.b}: {c}"}


@pytest.mark.parametrize("entries", ["{meta.a: 1, meta.b: 2, meta.c: 3}", "{meta: {a: 1, b: 2, c: 3}}"])
def test_the_command_line_changes_a_recipes_nested_field_however_that_is_written(tmp_path, entries):
    (tmp_path / "recipe").mkdir()
    (tmp_path / "recipe/mine.yaml").write_text(f"# @package _global_\nsource:\n filter:\n  min: {entries}")
    changes = ["source.filter.min.meta.a=5", "source.filter.min.meta.b=null"]
    job = settings("recipe=mine", f"--config-dir={tmp_path}", *changes)
    assert job.recipe.source.filter.min == {"meta.a": 5, "meta.c": 3}


def test_lists_in_a_multirun_need_no_inner_quotes_either():
    jobs = compose(["-m", "tokenizer.add_tokens=[<a>,<|b|>],['],[',c d],[]", "output.uri=o${hydra:job.num}"])
    assert [job.recipe.tokenizer.add_tokens for job in jobs] == [("<a>", "<|b|>"), ("],[", "c d"), ()]


def test_multirun_gives_a_job_for_each_value_and_leaves_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = ["--multirun", "source.path=a (1),b", "budget.tokens=1M,2M"]
    jobs = compose([*sweep, "output.uri=out/${hydra:job.num}"])
    assert [
        (*job.recipe.source.path, job.recipe.budget.tokens, job.execution.output_uri) for job in jobs
    ] == [
        ("a (1)", 10**6, "out/0"),
        ("a (1)", 2 * 10**6, "out/1"),
        ("b", 10**6, "out/2"),
        ("b", 2 * 10**6, "out/3"),
    ]
    assert "outputs of their own" in message(*sweep)
    assert not list(tmp_path.iterdir())


def test_cfg_job_prints_the_config():
    result = shardmill("prepare", "recipe=gemma", "--cfg", "job")
    assert (result.code, yaml.safe_load(result.out)["output"]["format"]) == (0, "npy")
