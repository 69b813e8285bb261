"""Uploading a finished output to a data set on the Hub."""

import logging
from contextlib import ExitStack, suppress
from functools import partial
from http import HTTPStatus

import orjson
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from prep import storage
from prep.errors import JobError, UserError
from prep.filenames import DROPPED, MANIFEST
from prep.output.manifest import Manifest, is_our_manifest, read_json
from prep.recipe import Recipe
from prep.storage.hub import LOG_IN, HubPath
from prep.storage.ranged import OnePassFile

FILES_IN_A_COMMIT = 100
"""The Hub advises no more."""
UPLOADS_AT_ONCE = 5
UNFINISHED = "unfinished_push.json"
"""Lists the files of a push that takes several commits, so that the next push can clean up after a kill."""

log = logging.getLogger(__name__)


def check_name(dataset: str) -> None:
    if not HubPath.is_repository(dataset):
        raise UserError(f"push.dataset={dataset} is not a data set's name. Write OWNER/NAME.")


def check_dropped(recipe: Recipe, private: bool) -> None:
    """The manifest lists the files of `output.dropped`, so a push cannot leave them out."""
    if (mode := recipe.output.dropped) == "none":
        return
    if not private and any(each.kind == "pii" for s in recipe.sources.values() for each in s.transforms):
        raise UserError(
            f"With output.dropped={mode}, the push would publish dropped texts that have not been through "
            "pii. Set output.dropped=none, or push.private=true."
        )
    log.warning(
        "The push includes %s/, with the texts that were dropped. output.dropped=none leaves it out.", DROPPED
    )


def check_push(dataset: str, private: bool) -> None:
    """Refuse to put a private output into a public data set. This changes nothing on the Hub."""

    def is_public(api: HfApi) -> bool:
        with suppress(errors.RepositoryNotFoundError):
            return not api.dataset_info(dataset, expand=["private"]).private
        return False

    check_name(dataset)
    remote = HubPath("dataset", dataset, None)
    if private and remote.ask(is_public):
        raise UserError(
            f"push.dataset={dataset} already exists and is public, but push.private is true. To publish the "
            "output, set push.private=false. Otherwise choose another name, or make the data set private at "
            f"{remote.page}/settings."
        )


def prepare_push(dataset: str, private: bool) -> None:
    """Create the data set if need be, and check that the token may write to it."""
    remote = HubPath("dataset", dataset, None)
    remote.ask(lambda api: api.create_repo(dataset, repo_type="dataset", private=private, exist_ok=True))
    remote.ask(partial(_check_may_write, dataset))


def _check_may_write(dataset: str, api: HfApi) -> None:
    """For a data set that exists, `create_repo` succeeds with any token that may read it."""
    try:
        api.auth_check(dataset, repo_type="dataset", write=True)
    except errors.HfHubHTTPError as error:
        if error.response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise UserError(f"push.dataset={dataset} needs a token that may write to it: {LOG_IN}.") from None
        if error.response.status_code != HTTPStatus.NOT_FOUND:  # A mirror may not offer this check.
            raise


def push(output_uri: str, manifest: Manifest, dataset: str) -> None:
    """Upload the manifest's files in place of an earlier push's.

    The first commit removes the earlier push, and the last adds the manifest. So no commit holds both old
    and new shards, or a manifest that describes other files.
    """
    remote = HubPath("dataset", dataset, None)
    pushed = read_json(storage.join(remote.uri, MANIFEST))
    names = [*(file.name for file in manifest.files), MANIFEST]
    if pushed == orjson.loads(manifest.serialise()) and not _absent(remote, names):
        return
    earlier = {MANIFEST, *(file["name"] for file in pushed["files"])} if is_our_manifest(pushed) else set()
    earlier.update(read_json(storage.join(remote.uri, UNFINISHED)).get("files", ()))
    for at in range(0, len(names), FILES_IN_A_COMMIT):
        batch = names[at : at + FILES_IN_A_COMMIT]
        stale = sorted(earlier - set(batch)) if at == 0 else []
        unfinished = None if MANIFEST in batch else names
        remote.ask(partial(_commit, remote, output_uri, batch, stale, unfinished), f"Pushing to {dataset}")
    if absent := _absent(remote, names):  # The client leaves out ignored files without a word.
        raise UserError(
            f"{dataset} lacks {absent[0]} after the push, so it is incomplete. If its .gitignore matches "
            "that name, change it. Then run the job again."
        )


def _absent(remote: HubPath, names: list[str]) -> list[str]:
    return sorted({*names} - {HubPath.parse(entry.uri).path for entry in remote.entries(names)})


def _commit(
    remote: HubPath,
    output_uri: str,
    names: list[str],
    stale: list[str],
    unfinished: list[str] | None,
    api: HfApi,
) -> None:
    # The Hub refuses to delete a file that is not there, as after a commit whose answer was lost.
    deleted = remote.entries(stale if unfinished else [*stale, UNFINISHED])
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        CommitOperationDelete(HubPath.parse(entry.uri).path) for entry in deleted
    ]
    if unfinished:
        operations.append(CommitOperationAdd(UNFINISHED, orjson.dumps({"files": unfinished})))
    with ExitStack() as files, disable_progress_bars():
        for name in names:
            uri = storage.join(output_uri, name)
            if not (entry := storage.stat(uri)):
                raise JobError(f"{uri} is missing, so it cannot be pushed. Run the job again.")
            if storage.scheme_of(uri):
                # All the files of a commit stay open. Each is read once for its hash, and once to send it.
                file = OnePassFile(partial(storage.read, uri), entry.size, uri).buffered()
                operations.append(CommitOperationAdd(name, files.enter_context(file)))
            else:
                operations.append(CommitOperationAdd(name, uri))
        # For two files with the same content, the client would read one open file on two threads at once.
        threads = 1 if storage.scheme_of(output_uri) else UPLOADS_AT_ONCE
        try:
            api.create_commit(
                remote.repository,
                operations,
                commit_message="Upload shards",
                repo_type="dataset",
                num_threads=threads,
            )
        except errors.HfHubHTTPError:
            raise
        except (RuntimeError, ValueError) as error:  # The second says that the Hub will not take a file.
            # The client wraps the failure of a transfer, which decides whether to try again.
            raise error.__cause__ or JobError(f"Pushing to {remote.repository} failed: {error}") from None
