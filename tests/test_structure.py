"""The rules that hold the design in place: what may import what, and what each name means."""

import ast
import re
import subprocess
import sys
from collections import defaultdict

from tests.support.jobs import job_arguments, write_jsonl
from tests.support.material import GPT2, ROOT

PACKAGES_TOP_DOWN = [
    *("shardmill", "ray_jobs"),
    *("job", "verify", "publish", "report", "write", "plan", "train", "encode", "resolve", "shape"),
    *("layout", "loader", "transforms", "mask", "output", "formats", "parts", "tokenizer", "sources"),
    "storage",
]
"""Each may import only those after it, and the plain modules of `prep`, which import no package."""
TOP_LEVEL = ("shardmill", "ray_jobs", "prep")
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in TOP_LEVEL
    for path in (ROOT / package).rglob("*.py")
}


def package_of(dotted_name):
    top, second, *_ = *dotted_name.split("."), ""
    name = second if top == "prep" else top
    return name if name in PACKAGES_TOP_DOWN else None


def imports_in(code):
    """Also those inside functions, and those only for type checking."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import would escape this check"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def upward_imports(sources):
    layers = [*PACKAGES_TOP_DOWN, None]
    for path, code in sources.items():
        own = package_of(path.replace("/", "."))
        for name in imports_in(code):
            is_ours = name.partition(".")[0] in TOP_LEVEL
            is_upward = layers.index(package_of(name)) < layers.index(own)
            if is_ours and (is_upward or (own, package_of(name)) == ("tokenizer", "sources")):
                yield path, name


def test_imports_run_one_way():
    folders = {path.split("/")[1] for path in SOURCES if path.startswith("prep/") and path.count("/") > 1}
    assert folders | {"shardmill", "ray_jobs"} == set(PACKAGES_TOP_DOWN)
    # The top of `prep` exports the loader's names, and nothing else imports those from it.
    assert list(upward_imports(SOURCES | {"prep/__init__.py": ""})) == []


def test_the_check_of_imports_finds_one_that_runs_the_wrong_way():
    wrong = {
        "prep/encode/a.py": "def f():\n    from prep.write import b",
        "prep/c.py": "from prep import storage",
    }
    right = {"prep/write/b.py": "import numpy, prep.encode.a, prep.c"}
    assert list(upward_imports(wrong | right)) == [
        ("prep/encode/a.py", "prep.write.b"),
        ("prep/c.py", "prep.storage"),
    ]


def test_each_step_has_its_package_and_builds_only_on_earlier_steps():
    steps = ["resolve", "encode", "plan", "write", "publish"]
    assert [name for name in reversed(PACKAGES_TOP_DOWN) if name in steps] == steps
    used = {name.rpartition(".")[0] for name in imports_in(SOURCES["prep/job/steps.py"])}
    assert {f"prep.{step}.step" for step in steps} <= used


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path, code in SOURCES.items():
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def files_with(pattern):
    return sorted(path for path, code in SOURCES.items() if re.search(pattern, code))


def test_one_file_knows_rays_private_names():
    assert files_with(r"\bray(\.\w+)*\._[a-z]") == ["ray_jobs/runners/ray_internals.py"]
    assert files_with(r"\bunittest\b") == []


def test_only_a_rule_a_packer_or_a_format_knows_what_its_name_means():
    assert files_with(r"(split|pack)\.mode (==|!=|in|not in) ") == []
    assert files_with(r"(output|manifest)\.format (==|!=) ") == []


def test_one_file_looks_inside_a_manifests_recipe():
    assert files_with(r"recipe(\[|\.get\()") == []


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert "Traceback" not in done.stderr, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def command(*arguments):
    return f"from ray_jobs.cli import main; assert main({list(map(str, arguments))}) in (0, 2)"


def test_prep_imports_neither_ray_nor_hydra():
    paths = [path for path in (ROOT / "prep").rglob("*.py") if "import torch" not in path.read_text()]
    names = [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths
    ]
    loaded = modules_after(f"import {', '.join(names)}")
    assert "prep.job.steps" in loaded
    assert not loaded & {"ray", "hydra", "omegaconf", "ray_jobs", "shardmill"}


def test_help_and_config_errors_wait_for_no_heavy_library():
    for arguments in (
        ["--help"],
        ["prepare", "--help"],
        ["recipes"],
        ["--version"],
        ["prepare", "budget.tokns=1"],
        ["prepare", "split.mode=x"],
    ):
        assert not modules_after(command(*arguments)) & {"ray", "numpy", "pyarrow", "numba"}, arguments


def test_importing_shardmill_waits_for_no_library():
    assert not modules_after("import shardmill") & {"ray", "hydra", "numpy", "pyarrow", "numba", "torch"}
    assert not modules_after("from shardmill import UserError, open") & {"ray", "hydra", "numba", "torch"}


def test_a_wrong_input_is_refused_before_ray_loads(tmp_path):
    assert "ray" not in modules_after(command("prepare", f"source.path={tmp_path}/missing"))


def test_an_ordinary_run_imports_neither_torch_nor_transformers(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", ["Some text."])
    loaded = modules_after(command(*job_arguments(source, tmp_path / "out", f"tokenizer.name={GPT2}")))
    assert (tmp_path / "out/manifest.json").exists()
    assert not loaded & {"torch", "transformers", "datasets", "ray"}
    assert not loaded & {"obstore", "botocore", "google.auth", "azure.identity"}
