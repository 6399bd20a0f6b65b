"""One model repository on the Hugging Face hub, and its copy in the cache that other runtimes share."""

import difflib
import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minillm.errors import ModelError
from minillm.storage import atomic, cache_folder, require_space

_LISTING_SECONDS = 15
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)
_REMEDIES = {
    401: "run `hf auth login`, or set HF_TOKEN to a valid token",
    403: "check that your token may read it (`hf auth whoami`), and that no proxy forbids the hub",
    429: "wait a few minutes, or run `hf auth login` for a higher limit",
}


class UnreachableError(ModelError):
    """The hub gave no answer, so the cache is all there is."""


class NotOnHubError(ModelError):
    """The hub has no such repository, or hides it."""


def hub_cache() -> Path:
    # The rest of huggingface_hub takes a third of a second to import, which a cached model must not pay.
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def cached_repositories() -> list[str]:
    return [path.name.removeprefix("models--").replace("--", "/", 1) for path in hub_cache().glob("models--*--*")]


class Repository:
    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        self.name = name
        self._endpoint = constants.ENDPOINT
        self.folder = hub_cache() / f"models--{name.replace('/', '--')}"
        self._default_path = cache_folder() / "defaults" / self.folder.name

    def snapshots(self) -> list[Path]:
        """The cached revisions: `main`, and then the most recently added to."""
        folders, main = [path for path in self.folder.glob("snapshots/*") if path.is_dir()], self._main()
        return sorted(folders, key=lambda path: (path.name != main, -path.stat().st_mtime_ns))

    def current_snapshots(self) -> list[Path]:
        """A cache that does not say which revision is `main` has no stale one."""
        return [path for path in self.snapshots() if self._main() in (None, path.name)]

    def _main(self) -> str | None:
        """The revision that it was when the hub was last asked."""
        with suppress(OSError, ValueError):
            return (self.folder / "refs" / "main").read_text("utf-8").strip()
        return None

    def refuse_if_stale(self, snapshot: Path, model: Path) -> None:
        """Another revision may be another branch, and so another model."""
        if snapshot not in self.current_snapshots():
            raise ModelError(
                f"the hub cannot be reached, and this machine has only revision {snapshot.name[:7]} of {self.name}, "
                f"which is not main; to run that one, give its path: {model}"
            )

    @property
    def default_file(self) -> str | None:
        """What the bare name meant when the hub was last asked."""
        with suppress(OSError, ValueError):
            return self._default_path.read_text("utf-8")
        return None

    @default_file.setter
    def default_file(self, name: str) -> None:
        with suppress(OSError), atomic(self._default_path) as temporary:
            temporary.write_text(name, "utf-8")

    def list_files(self) -> dict[str, int]:
        """Each file's size, by its path in the repository."""
        from huggingface_hub import HfApi

        with self._explained():
            files = HfApi(self._endpoint).model_info(self.name, files_metadata=True, timeout=_LISTING_SECONDS).siblings
        return {file.rfilename: file.size or 0 for file in files or []}

    def download(self, names: list[str], sizes: dict[str, int]) -> Path:
        """Fetch the files in order, each whole or not at all, with progress. Returns the snapshot that has them."""
        from huggingface_hub import hf_hub_download

        if absent := [name for name in names if name not in sizes]:
            raise ModelError(f"the repository {self.name} lacks {absent[0]}")
        held = self.snapshots()  # revisions share the files that did not change
        require_space(self.folder, sum(sizes[name] for name in names if not any((at / name).exists() for at in held)))
        with self._explained():
            for name in names:
                path = hf_hub_download(self.name, name, endpoint=self._endpoint, cache_dir=self.folder.parent)
        return Path(path).parents[name.count("/")]

    def complete(self, snapshot: Path, names: Iterable[str]) -> None:
        """Add to a cached revision those of the files that it has on the hub, if the hub answers."""
        from huggingface_hub import hf_hub_download

        with suppress(ModelError):
            for name in names if snapshot in self.snapshots() else ():
                with suppress(NotOnHubError), self._explained():
                    hf_hub_download(
                        self.name, name, revision=snapshot.name, endpoint=self._endpoint, cache_dir=self.folder.parent
                    )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            page = f"{self._endpoint}/{self.name}"
            raise ModelError(f"{self.name} is gated; accept its terms at {page}, then run `hf auth login`") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise self._absent() from None
        except errors.OfflineModeIsEnabled:
            raise UnreachableError(f"cannot download {self.name} while HF_HUB_OFFLINE is set; unset it") from None
        except Exception as error:  # the classes depend on which HTTP library this version of the client uses
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise ModelError(f"cannot write to {self.folder}: {error.strerror}; HF_HOME moves the cache") from None
            status = _status(error)
            if status == 404:  # a mirror does not add the hub's own error codes
                raise self._absent() from None
            reason = f"HTTP status {status}" if status else _root_cause(error)
            remedy = _REMEDIES.get(status, "try again later") if status else "check the network, and try again"
            raise UnreachableError(f"cannot download {self.name} from {self._endpoint}: {reason}; {remedy}") from error

    def _absent(self) -> NotOnHubError:
        message = f"{self.name} is neither a local path nor a repository that {self._endpoint} offers"
        cached = {name.lower(): name for name in cached_repositories() if name != self.name}
        if close := difflib.get_close_matches(self.name.lower(), cached, 1, 0.85):
            return NotOnHubError(f"{message}; did you mean {cached[close[0]]}? `minillm list` shows what is downloaded")
        search = f"https://huggingface.co/models?search={self.name.partition('/')[2]}"
        return NotOnHubError(f"{message}; look for its name at {search}, or run `hf auth login` if it is private")


def _status(error: BaseException | None) -> int | None:
    """The client reports a failed download as a missing cache entry, caused by the hub's answer."""
    while error and not (status := getattr(getattr(error, "response", None), "status_code", None)):
        error = error.__cause__
    return status if error else None


def _root_cause(error: BaseException) -> str:
    """HTTP libraries wrap "Connection refused" in several lines of their own."""
    while (inner := error.__cause__ or error.__context__) and str(inner):
        error = inner
    return str(error).partition("\n")[0] or type(error).__name__
