"""`Windows` as a trainer uses it: checkpoints, boundaries, one source, phases, and the global step."""

import json
import pickle
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import prep
from tests.support.jobs import END, prepare, shardmill
from tests.support.traced import PACKED_AND_DRAWN, write_mixture

torch = pytest.importorskip("torch")
stateful = pytest.importorskip("torchdata.stateful_dataloader")

LENGTH = 97
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


@pytest.fixture(scope="module")
def plain(traced, tmp_path_factory):
    return prepare(traced[0], tmp_path_factory.mktemp("plain"), "output.shard_tokens=1500")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its shards are so small that some hold only one source."""
    settings, _ = write_mixture(tmp_path_factory.mktemp("sources"))
    return prepare(
        "null", tmp_path_factory.mktemp("mixed"), *settings, "budget.tokens=7000", "output.shard_tokens=150"
    )


def windows_of(*outputs, **options):
    return prep.Windows([each.folder for each in outputs], **{"length": LENGTH, "batch_size": 4, **options})


def lists(batches):
    return [batch.tolist() for batch in batches]


def rows(batches):
    return [row for batch in lists(batches) for row in batch]


def loader_of(windows, workers, **options):
    return stateful.StatefulDataLoader(windows, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_goes_on_where_it_stopped_twice(plain, workers):
    unbroken, got, state = lists(windows_of(plain)), [], {}
    for steps in (1, 6, None):
        windows = windows_of(plain)
        next(iter(windows))  # A look at the first batch changes nothing.
        (loader := loader_of(windows, workers)).load_state_dict(state)
        got += lists(islice(loader, steps))
        if steps == 6:
            next(iter(windows))  # Nor does one just before a checkpoint.
        state = pickle.loads(pickle.dumps(loader.state_dict()))
    assert got == unbroken
    (loader := loader_of(windows_of(plain), workers)).load_state_dict(state)
    assert lists(loader) == unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_refuses_a_state_that_it_would_miscount(plain, mixed, workers):
    loader = loader_of(windows_of(plain), workers)
    assert len(list(islice(loader, 3))) == 3
    for windows, message in [
        (windows_of(plain, batch_size=5), "had another batch size"),
        (windows_of(plain, state=windows_of(plain).state(2)), "had another batch size"),
        (windows_of(mixed), "saved for other tokens"),
    ]:
        (other := loader_of(windows, workers)).load_state_dict(loader.state_dict())
        with pytest.raises(prep.UserError, match=message):
            next(iter(other))


def test_rare_snapshots_resume_rightly_and_not_with_another_batch_size(plain):
    options = {"snapshot_every_n_steps": 4, "persistent_workers": True}
    unbroken, got, states = lists(windows_of(plain)), [], [{}]
    for steps in (3, 6, None):
        (loader := loader_of(windows_of(plain), 2, **options)).load_state_dict(states[-1])
        got += lists(islice(loader, steps))
        states.append(loader.state_dict())
    assert got == unbroken == lists(loader)
    (loader := loader_of(windows_of(plain, batch_size=5), 2, **options)).load_state_dict(states[1])
    with pytest.raises(prep.UserError, match="had another batch size"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_finished_loader_does_not_repeat_a_phase_when_one_is_added(plain, mixed, workers):
    def resumed(state):
        (loader := loader_of(windows_of(plain, mixed, plain, drop_last=True), workers)).load_state_dict(state)
        return loader

    first, unbroken = loader_of(windows_of(plain, drop_last=True), workers), lists(resumed({}).dataset)
    states = [first.state_dict() for _ in first]
    assert lists(loader := resumed(states[2])) == unbroken[3:]
    assert next(iter(loader)).tolist() == unbroken[0]
    with pytest.raises(prep.UserError, match="starts again at the first batch"):
        next(iter(resumed(first.state_dict())))


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.exhaustive)])
def test_one_source_with_boundaries_resumes_on_object_storage(mixed, s3, start):
    def described(batches):
        return [(each["input_ids"].tolist(), each["cu_seqlens"].tolist()) for each in batches]

    uri, options, got, state = s3.new_folder(), {"source": "code", "boundaries": True}, [], {}
    for path in filter(Path.is_file, mixed.folder.rglob("*")):
        s3.upload(path, f"{uri}/{path.relative_to(mixed.folder)}")
    for steps in (2, None):
        windows = prep.Windows(uri, length=LENGTH, batch_size=4, **options)
        windows[0]  # The parent has used the storage client, and has filled its caches.
        (loader := loader_of(windows, 1, multiprocessing_context=start)).load_state_dict(state)
        got += described(islice(loader, steps))
        state = loader.state_dict()
    assert got == described(windows_of(mixed, **options))
    assert len(got) > 2


def test_a_trainers_own_iterable_dataset_resumes_in_a_worker(plain):
    class Wrapper(torch.utils.data.IterableDataset):
        def __init__(self):
            self.windows = windows_of(plain)
            self.state_dict, self.load_state_dict = self.windows.state_dict, self.windows.load_state_dict

        def __iter__(self):
            return iter(self.windows)

    got, state = [], {}
    for steps in (2, 3, None):
        (loader := loader_of(Wrapper(), 1)).load_state_dict(state)
        got += lists(islice(loader, steps))
        state = loader.state_dict()
    assert got == lists(windows_of(plain))


def test_a_state_that_is_loaded_too_late_is_an_error(plain):
    windows = windows_of(plain)
    loader = torch.utils.data.DataLoader(windows, batch_size=None, num_workers=1, persistent_workers=True)
    loop = iter(windows)
    assert next(iter(loader)).tolist() == next(loop).tolist()
    windows.load_state_dict(windows.state_dict(3))
    with pytest.raises(prep.UserError, match="workers started before load_state_dict"):
        next(iter(loader))
    with pytest.raises(prep.UserError, match="during this loop"):
        next(loop)
    assert lists(windows) == lists(windows_of(plain))[3:]


def test_a_pickled_copy_also_notices_its_workers(plain):
    windows = pickle.loads(pickle.dumps(windows_of(plain)))
    next(iter(torch.utils.data.DataLoader(windows, batch_size=None, num_workers=1)))
    with pytest.raises(prep.UserError, match="workers have read batches"):
        windows.state_dict()


def test_a_loop_after_an_indexed_state_counts_from_the_resume(plain):
    windows, resumed, unbroken = windows_of(plain), windows_of(plain), lists(windows_of(plain))
    windows[4]
    resumed.load_state_dict(windows.state_dict())
    assert lists(islice(resumed, 2)) + lists(windows_of(plain, state=resumed.state_dict(2))) == unbroken[5:]
    windows[-1]
    (finished := windows_of(plain)).load_state_dict(windows.state_dict())
    assert lists(finished) == []


def test_what_programs_did_with_the_first_release(plain):
    class Inputs(prep.Windows):
        def __getitem__(self, step):
            return super().__getitem__(step)[:, :-1]

    assert next(iter(Inputs(plain.folder, length=LENGTH, batch_size=4))).shape == (4, LENGTH - 1)
    with torch.inference_mode(), torch.device("meta"):
        forever = windows_of(plain, epochs=1 << 60)
    loader = torch.utils.data.DataLoader(forever, batch_size=None, num_workers=1)
    assert next(iter(loader)).tolist() == windows_of(plain)[0].tolist()


def test_a_loop_is_counted_and_resumes_with_another_batch_size(plain):
    windows, resumed = windows_of(plain), windows_of(plain, batch_size=3)
    first = rows(islice(windows, 5))
    resumed.load_state_dict(json.loads(json.dumps(windows.state_dict())))
    assert first + rows(torch.utils.data.DataLoader(resumed, batch_size=None)) == rows(windows)


def test_a_plain_loader_resumes_rightly_or_says_why_not(plain):
    def plain_loader(windows, workers=0):
        return torch.utils.data.DataLoader(windows, batch_size=None, num_workers=workers)

    windows, resumed = windows_of(plain), windows_of(plain)
    first = lists(islice(plain_loader(windows), 5))
    state, unbroken = windows.state_dict(), lists(windows)
    assert first + lists(plain_loader(windows_of(plain, state=state))) == unbroken
    resumed.load_state_dict(state)
    with pytest.raises(prep.UserError, match="starts again at the first batch"):
        next(iter(plain_loader(resumed)))
    assert lists(resumed) == unbroken[5:]

    next(iter(plain_loader(windows, workers=1)))
    with pytest.raises(prep.UserError, match="workers have read batches that are not counted"):
        windows.state_dict()
    assert lists(windows_of(plain, state=windows.state_dict(1))) == unbroken[1:]
    loop = iter(resumed)
    assert next(loop).tolist() == resumed[0].tolist()
    with pytest.raises(prep.UserError, match="both by a loop and by their index"):
        resumed.state_dict()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:.*TypedStorage")
def test_a_distributed_checkpoint_holds_the_state(plain, tmp_path):
    from torch.distributed import checkpoint

    windows, resumed = windows_of(plain), windows_of(plain)
    first = lists(islice(windows, 5))
    checkpoint.save({"data": windows}, checkpoint_id=tmp_path)
    checkpoint.load({"data": resumed}, checkpoint_id=tmp_path)
    assert first + lists(resumed) == lists(windows)


def labelled_tokens(output, source=None, split="train"):
    """Each token, with its document and its offset there, by the index alone."""
    return [
        (token, (row["source"], row["document"]), row["document_offset"] + at)
        for row in sorted(output.index(), key=lambda row: (row["shard"], row["offset"]))
        if row["split"] == split and source in (None, row["source"])
        for at, token in enumerate(output.shard(row["shard"])[row["offset"] :][: row["tokens"]])
    ]


def assert_boundaries(windows, labelled):
    cut = [labelled[at : at + LENGTH] for at in range(0, len(labelled) - LENGTH + 1, LENGTH)]
    for step, batch in enumerate(windows):
        positions = []
        for window in cut[4 * step : 4 * step + 4]:
            for at, (_, document, offset) in enumerate(window):
                goes_on = at and window[at - 1][1:] == (document, offset - 1)
                positions.append(positions[-1] + 1 if goes_on else 0)
        starts = [at for at, position in enumerate(positions) if not position]
        assert batch["input_ids"].tolist() == [[token for token, *_ in each] for each in cut[4 * step :][:4]]
        assert batch["position_ids"].flatten().tolist() == positions
        assert batch["cu_seqlens"].tolist() == [*starts, len(positions)]
        assert (batch["cu_seqlens"].dtype, batch["max_seqlen"]) == (torch.int32, max(positions) + 1)
    assert len(windows) == -(-len(cut) // 4) > 1


@pytest.mark.parametrize("source", [None, "web", "code"])
def test_boundaries_of_a_mixture_and_of_one_source_are_the_indexs(mixed, source, monkeypatch):
    monkeypatch.setattr("prep.loader.training_tokens.FRAGMENTS_KEPT", 5)
    windows = windows_of(mixed, seed=None, boundaries=True, source=source)
    assert_boundaries(windows, labelled_tokens(mixed, source))
    copy, tokens = pickle.loads(pickle.dumps(windows)), mixed.tokens()
    assert [tokens[at] for at in copy.starts(1)] == copy[1]["input_ids"][:, 0].tolist()


@pytest.mark.parametrize("settings", [["tokenizer.frame=none", "output.shard_tokens=194"], PACKED_AND_DRAWN])
def test_boundaries_need_no_end_token_and_follow_packing(traced, tmp_path, settings):
    output = prepare(traced[0] / "b.parquet", tmp_path, *settings)
    assert_boundaries(windows_of(output, seed=None, boundaries=True), labelled_tokens(output))


def test_a_model_gives_each_document_the_logits_that_it_has_alone(plain):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=END + 1, **sizes))
    batch = windows_of(plain, boundaries=True)[0]
    logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    documents = batch["input_ids"].flatten().split(batch["cu_seqlens"].diff().tolist())
    assert len(documents) > 4
    torch.testing.assert_close(
        logits.flatten(0, 1), torch.cat([model(ids[None]).logits[0] for ids in documents])
    )


def test_an_empty_batch_has_boundaries_too(mixed):
    batch = windows_of(mixed, source="web", boundaries=True, rank=999, world_size=1000)[0]
    assert (batch["position_ids"].shape, batch["cu_seqlens"].tolist()) == ((0, LENGTH), [0])


def test_outputs_follow_one_another_and_one_can_be_added_at_a_resume(plain, mixed):
    first = windows_of(plain, epochs=2, batch_size=7)
    both = rows(windows_of(plain, mixed, epochs=[2, 1], batch_size=7))
    assert both == rows(first) + rows(windows_of(mixed))
    assert len(rows(first)) % 7
    for stop in (3, len(first)):
        resumed = windows_of(plain, mixed, epochs=[2, 1], state=first.state_dict(stop))
        assert rows(islice(first, stop)) + rows(resumed) == both
    later = resumed.state_dict(1)
    for outputs, epochs in [((plain, mixed), 1), ((mixed, plain), [2, 1]), ((plain,), 3)]:
        with pytest.raises(prep.UserError, match="saved for other tokens"):
            windows_of(*outputs, epochs=epochs, state=later)


def test_the_global_step_counts_through_resumes_of_any_size(plain):
    trained, state = [], None
    for batch_size, world_size, steps in [(2, 3, 4), (2, 3, 2), (5, 2, 3), (1, 4, 2)]:
        ranks = [
            windows_of(plain, batch_size=batch_size, rank=rank, world_size=world_size, state=state)
            for rank in range(world_size)
        ]
        trained += [[each.starts(step).tolist() for each in ranks] for step in range(steps)]
        state = json.loads(json.dumps(ranks[0].state_dict(steps)))
    for step, starts in enumerate(trained):
        assert [each.global_starts(step).tolist() for each in ranks] == [*starts, [], []][:4]
    with pytest.raises(prep.UserError, match="There is no step 999"):
        ranks[0].global_starts(999)


def test_the_first_releases_state_gives_a_global_step_if_it_can(plain):
    windows = windows_of(plain)
    assert windows_of(plain, state=windows.state(5)).global_starts(7).tolist() == windows.starts(7).tolist()
    resumed = windows_of(plain, batch_size=3, state=windows.state(5))
    with pytest.raises(prep.UserError, match="does not count its steps"):
        windows_of(plain, batch_size=3, state=resumed.state_dict(1)).global_starts(7)


def test_inspect_lists_the_documents_that_each_rank_trains_on(plain, mixed, tmp_path):
    state = windows_of(plain, batch_size=5, seed=3).state_dict(2)
    (tmp_path / "state.json").write_text(json.dumps(state))
    ranks = [windows_of(plain, mixed, seed=3, rank=rank, world_size=3, state=state) for rank in range(3)]
    step = (len(rows(windows_of(plain))) - 10) // 12  # It has windows of both outputs.
    flags = [f"--length={LENGTH}", "--batch-size=4", "--world-size=3", "--seed=3", f"--step={step + 2}"]
    result = shardmill(
        "inspect", plain.folder, "--then", mixed.folder, "--state", tmp_path / "state.json", *flags, "--json"
    )
    listed, rebuilt = json.loads(result.out)["documents"], [[[] for _ in range(4)] for _ in ranks]
    for each in listed:
        output = prep.open(each["output"])
        rebuilt[each["rank"]][each["window"]] += output.tokens()[each["at"] :][: each["tokens"]].tolist()
        assert vars(output.locate(each["at"] + each["tokens"] - 1)) == each["location"]
    assert rebuilt == [windows[step].tolist() for windows in ranks]
    assert len(Counter(each["output"] for each in listed)) == 2
    assert f"Step {step + 2} has 12 windows on 3 ranks." in result.err
    assert len(result.err.splitlines()) == len(listed) + 2


def test_mistakes_are_refused(traced, plain, mixed, tmp_path):
    other = prepare(traced[0], tmp_path, "tokenizer.add_tokens=[NEW]")
    for outputs, options, message in [
        ((), {}, "list of outputs is empty"),
        ((plain, other), {}, "different tokenizers"),
        ((plain, mixed), {"epochs": [1]}, "is for 2 outputs"),
        ((plain,), {"source": "web"}, "is not a mixture"),
        ((mixed,), {"source": "wbe"}, "Choose one of"),
        ((mixed,), {"source": "web", "state": windows_of(mixed).state(1)}, "saved for other tokens"),
        ((plain,), {"state": windows_of(plain).state_dict(1) | {"history": [[1, 5, 1]]}}, "is not what"),
    ]:
        with pytest.raises(prep.UserError, match=message):
            windows_of(*outputs, **options)
    run = ["--step=1", "--length=9", "--batch-size=1", "--world-size=1"]
    for flags, message in [
        (run[:3], "--step needs --length, --batch-size and --world-size"),
        (run[1:], "--length describes a training run"),
        ([*run, "--state=absent.json"], "is not a JSON file"),
    ]:
        result = shardmill("inspect", plain.folder, *flags)
        assert (result.code, message in result.err) == (2, True)
