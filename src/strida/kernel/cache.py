"""Compiled kernels on disk. The cache only saves time, so no fault in it is an error."""

import functools
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 256 * 2**20
SUFFIX = ".kernel"
CHECKSUM_BYTES = hashlib.sha256().digest_size
# Measuring the folder costs more than a small kernel, so only about one write in this many does.
WRITES_PER_TRIM = 32


def directory() -> Path:
    if chosen := os.environ.get("STRIDA_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("strida")


@functools.cache
def file_digest(path: str | Path) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]


@functools.cache
def source_digest(backend: str) -> str:
    """Of all the packages that a back end's generators are built from."""
    root = Path(__file__).parents[1]
    paths = (path for name in ("core", "kernel", backend) for path in (root / name).rglob("*.py"))
    return " ".join(map(file_digest, sorted(paths)))


def read(key: str) -> bytes | None:
    """The entry for a key of hexadecimal digits, unless it is missing, damaged or not our own."""
    path = directory() / (key + SUFFIX)
    try:
        with path.open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            checksum, content = file.read(CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):
        path.touch()  # Trimming removes what has been unused for longest.
    return content


def write(key: str, content: bytes) -> None:
    folder = directory()
    with suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With the entries' suffix, a file left by a killed process is trimmed like any other.
        handle, temporary = tempfile.mkstemp(SUFFIX, dir=folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            os.replace(temporary, folder / (key + SUFFIX))
        finally:
            Path(temporary).unlink(missing_ok=True)
        if int(key, 16) % WRITES_PER_TRIM == 0:
            _trim(folder)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries are run as machine code, so nobody else may have been able to write them."""
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _trim(folder: Path) -> None:
    entries = [(path.stat(), path) for path in folder.glob("*" + SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
