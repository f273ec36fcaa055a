"""Lists and fetches the objects of an S3 bucket through `pyarrow.fs`, and explains its errors without credentials."""

import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote

from monitor.config.secrets import KNOWN_SECRETS, STARS
from monitor.core.errors import Unreachable, UserError

CONNECT_SECONDS = 3
SILENCE_SECONDS = 15
"""A request is given up after this long without a byte."""
ATTEMPTS = 2
_BLOCK_BYTES = 8 << 20
_OPTIONS = ("endpoint_override", "region", "scheme")
_URL = re.compile(
    r"s3://(?:(?P<user>[^:/@]+):(?P<secret>[^@]*)@)?(?P<bucket>[\w.-]+)(?P<key>/.*?)?(?:\?(?P<options>\w+=.*))?",
    re.IGNORECASE | re.DOTALL,
)
_REFUSED = re.compile(r"ACCESS_DENIED|SIGNATURE_DOES_NOT_MATCH|INVALID_ACCESS_KEY_ID|ExpiredToken|HTTP status 40[13]")
_DOWN = re.compile(r"NETWORK_CONNECTION|SLOW_DOWN|THROTTLING|UNAVAILABLE|INTERNAL_FAILURE|TIMEOUT|HTTP status 5")


class Child(NamedTuple):
    """An entry of a folder, in a bucket or on a disk."""

    name: str
    is_folder: bool
    size: int = 0
    modified: int = 0
    problem: str = ""
    """Why the entry is left out, if that does not depend on its name."""


class Bucket:
    """The bucket of a URL such as `s3://logs/capture?region=eu-west-1`. Paths start with the bucket's name."""

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            # A malformed URL may have a secret anywhere, so it is not quoted.
            raise UserError("Write a bucket's URL as s3://BUCKET/PATH, or as s3://KEY:SECRET@BUCKET/PATH.")
        self.name = parts["bucket"]
        self.path = self.name + (parts["key"] or "").rstrip("/")
        self._login = {}
        if parts["user"]:
            self._login = {"access_key": unquote(parts["user"]), "secret_key": unquote(parts["secret"])}
            KNOWN_SECRETS.add(dict.fromkeys([parts["user"], parts["secret"], *self._login.values()], STARS))
        self._options = dict(parse_qsl(parts["options"] or ""))
        if self._options.keys() - _OPTIONS:
            raise UserError(f"The URL of s3://{self.path} may have only these options: {', '.join(_OPTIONS)}.")
        self._filesystem: Any = None

    def find(self, path: str) -> Child | None:
        """Return the object or folder at a path, or None."""
        from pyarrow.fs import FileType

        try:
            info = self._connected().get_file_info(path)
        except (OSError, ValueError) as error:
            raise self._explain(path, error) from None
        return None if info.type == FileType.NotFound else _child(info)

    def list_folder(self, folder: str, recursive: bool) -> dict[str, list[Child]]:
        """Return the entries of a folder, and if `recursive` of all the folders below it, by the folder's path."""
        from pyarrow.fs import FileSelector

        try:
            infos = self._connected().get_file_info(FileSelector(folder, recursive=recursive))
        except (OSError, ValueError) as error:
            # A folder exists only while it has objects.
            if isinstance(error, FileNotFoundError) and self.find(self.name):
                return {}
            raise self._explain(folder, error) from None
        tree: dict[str, list[Child]] = {}
        for info in infos:
            tree.setdefault(info.path.rpartition("/")[0], []).append(_child(info))
        return tree

    def download(self, path: str, target: Path) -> None:
        """Copy an object to a file. Raises Unreachable if the server is down, and OSError for any other fault."""
        try:
            with self._connected().open_input_file(path) as source, target.open("wb") as copy:
                shutil.copyfileobj(source, copy, max(min(source.size(), _BLOCK_BYTES), 1))
        except FileNotFoundError:
            raise OSError("it has been deleted") from None
        except OSError as error:
            if _DOWN.search(str(error)):
                raise self._explain(path, error) from None
            raise OSError("access is denied" if _REFUSED.search(str(error)) else _cause(error)) from None

    def _connected(self) -> Any:
        # Importing `pyarrow.fs` loads the AWS SDK, which commands on local files do without.
        from pyarrow import fs

        if self._filesystem is None:
            options, environment = self._options, os.environ.get
            endpoint = options.get("endpoint_override") or environment("AWS_ENDPOINT_URL_S3")
            endpoint = endpoint or environment("AWS_ENDPOINT_URL")
            region = options.get("region") or environment("AWS_REGION") or environment("AWS_DEFAULT_REGION")
            self._filesystem = fs.S3FileSystem(
                **self._login,
                endpoint_override=endpoint or None,
                scheme=options.get("scheme"),
                # Only AWS knows the regions of its buckets, and a server of one's own needs none.
                region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(self.name)),
                connect_timeout=CONNECT_SECONDS,
                request_timeout=SILENCE_SECONDS,
                retry_strategy=fs.AwsStandardS3RetryStrategy(ATTEMPTS),
            )
        return self._filesystem

    def _explain(self, path: str, error: Exception) -> UserError:
        start, text = f"Cannot read s3://{path}", str(error)
        if _DOWN.search(text):
            return Unreachable(f"{start}: the server does not answer ({_cause(error)}). Is the endpoint right?")
        if _REFUSED.search(text):
            return UserError(
                f"{start}: access is denied. Check the credentials, such as AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, and that they allow s3:ListBucket and s3:GetObject."
            )
        if isinstance(error, FileNotFoundError) or "NO_SUCH_BUCKET" in text:
            return UserError(f"{start}: there is no bucket {self.name}.")
        return UserError(f"{start}: {_cause(error)}.")


def _child(info: Any) -> Child:
    return Child(info.base_name, not info.is_file, info.size or 0, (info.mtime_ns or 0) // 1000)


def _cause(error: Exception) -> str:
    """Return the end of Arrow's message, which is the server's or curl's own."""
    return KNOWN_SECRETS.hide(str(error).rpartition(" operation: ")[2] or str(error)).strip().rstrip(".")
