"""Finds the GGUF file that a model's name stands for, if it stands for one."""

from collections.abc import Collection
from pathlib import Path

from huggingface_hub import (
    constants,
    model_info,
    scan_cache_dir,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CacheNotFound
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from typica.errors import TypicaError
from typica.gguf_files.file_names import SUFFIX, choose, matching, models_among
from typica.gguf_files.locations import (
    HUB_TIMEOUT_SECONDS,
    HubFile,
    LocalFile,
    Location,
)

# A config.json would not tell, since many repos of GGUF files have one too.
_CHECKPOINT_FILES = frozenset(
    [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME]
)


def find_gguf(model: str) -> Location | None:
    """Takes a file, or a folder or repo with an optional `:CHOICE` among its files.

    With no choice, a checkpoint in transformers' format comes before GGUF files.
    """
    path = Path(model)
    if path.is_file():
        return LocalFile(path)
    if path.is_dir():
        return _in_folder(model, path, choice="")
    source, _, choice = model.partition(":")
    if source.endswith(SUFFIX) and not choice:
        raise TypicaError(f"There is no file {model}: check the path.")
    if Path(source).is_dir():
        return _in_folder(source, Path(source), choice)
    if not choice and _is_cached_checkpoint(source):
        return None
    return _on_hub(source, choice)


def _chosen_path(source: str, paths: Collection[str], choice: str) -> str | None:
    models = models_among(paths)
    is_checkpoint = not models or not _CHECKPOINT_FILES.isdisjoint(paths)
    if is_checkpoint and not choice:
        return None
    return choose(source, models, choice)


def _in_folder(source: str, folder: Path, choice: str) -> LocalFile | None:
    path = _chosen_path(source, _paths_in(folder), choice)
    return None if path is None else LocalFile(folder / path)


def _paths_in(folder: Path) -> list[str]:
    """Looks one folder down too, where repos keep the parts of a split file."""
    files = [*folder.glob("*"), *folder.glob(f"*/*{SUFFIX}")]
    return [file.relative_to(folder).as_posix() for file in files]


def _is_cached_checkpoint(repo: str) -> bool:
    found = [try_to_load_from_cache(repo, name) for name in _CHECKPOINT_FILES]
    return any(isinstance(path, str) for path in found)


def _on_hub(repo: str, choice: str) -> Location | None:
    try:
        info = model_info(repo, timeout=HUB_TIMEOUT_SECONDS)
    except Exception:  # the hub and its HTTP client share no base class
        cached = _in_cache(repo, choice)
        if choice and not cached:
            raise
        return cached
    paths = frozenset(file.rfilename for file in info.siblings or ())
    path = _chosen_path(repo, paths, choice)
    return None if path is None else HubFile(repo, info.sha or "main", path, paths)


def _in_cache(repo: str, choice: str) -> LocalFile | None:
    """Looks in every cached version of a repo, the newest first."""
    try:
        cached_repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return None
    revisions = [
        revision
        for cached in cached_repos
        if cached.repo_type == "model" and cached.repo_id == repo
        for revision in cached.revisions
    ]
    revisions.sort(key=lambda revision: revision.last_modified, reverse=True)
    for revision in revisions:
        folder = revision.snapshot_path
        if matching(models_among(_paths_in(folder)), choice):
            return _in_folder(repo, folder, choice)
    return None
