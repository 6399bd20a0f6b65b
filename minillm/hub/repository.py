"""One model repository on the Hugging Face hub, and its copy in the cache that other runtimes share."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minillm.errors import ModelError
from minillm.storage import atomic, cache_folder, require_space

_LISTING_SECONDS = 15
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


class UnreachableError(ModelError):
    """The hub gave no answer, so the cache is all there is."""


class Repository:
    def __init__(self, name: str) -> None:
        # The rest of huggingface_hub takes a third of a second to import, which a cached model must not pay.
        from huggingface_hub import constants

        self.name = name
        self._endpoint = constants.ENDPOINT
        self._folder = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        self._default_path = cache_folder() / "defaults" / self._folder.name

    def snapshots(self) -> list[Path]:
        """The cached revisions, the most recently added to first."""
        folders = [path for path in self._folder.glob("snapshots/*") if path.is_dir()]
        return sorted(folders, key=lambda path: -path.stat().st_mtime_ns)

    def current_snapshots(self) -> list[Path]:
        """The revision that `main` was when the hub was last asked. A cache that does not say has no stale one."""
        try:
            main = (self._folder / "refs" / "main").read_text("utf-8").strip()
        except (OSError, ValueError):
            return self.snapshots()
        return [path for path in self.snapshots() if path.name == main]

    def warn_if_stale(self, snapshot: Path) -> None:
        if snapshot not in self.current_snapshots():
            revision = f"revision {snapshot.name[:7]} of {self.name}"
            warnings.warn(f"the hub cannot be reached, so this is {revision}, which is not main", stacklevel=2)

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
        require_space(self._folder, sum(sizes[name] for name in names if not any((at / name).exists() for at in held)))
        with self._explained():
            for name in names:
                path = hf_hub_download(self.name, name, endpoint=self._endpoint, cache_dir=self._folder.parent)
        return Path(path).parents[name.count("/")]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.name} is gated; accept its terms on the hub, then run `hf auth login`") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            hint = "check the name, or run `hf auth login` if it is private"
            raise ModelError(f"{self.name} is neither a local path nor a repository on the hub; {hint}") from None
        except errors.OfflineModeIsEnabled:
            raise UnreachableError(f"{self.name} is not cached, and HF_HUB_OFFLINE forbids downloading it") from None
        except Exception as error:  # the classes depend on which HTTP library this version of the client uses
            if isinstance(error, OSError) and error.errno in _CANNOT_WRITE:
                raise ModelError(f"cannot write to {self._folder}: {error.strerror}; HF_HOME moves the cache") from None
            status = getattr(getattr(error, "response", None), "status_code", None)
            reason = f"HTTP status {status}" if status else _root_cause(error)
            raise UnreachableError(
                f"cannot download {self.name} from {self._endpoint}: {reason}; check the name and the network"
            ) from error


def _root_cause(error: BaseException) -> str:
    """HTTP libraries wrap "Connection refused" in several lines of their own."""
    while (inner := error.__cause__ or error.__context__) and str(inner):
        error = inner
    return str(error).partition("\n")[0] or type(error).__name__
