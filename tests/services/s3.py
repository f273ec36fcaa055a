"""Runs SeaweedFS on loopback, as an S3 server that checks credentials."""

import json
from itertools import count
from pathlib import Path

import pytest
from pyarrow import fs

from tests.services import programs
from tests.services.process import Process
from tests.services.waiting import free_port

KEY, SECRET, REGION = "monitor-tests", "made/up+secret-for-tests", "us-east-1"


class S3:
    def __init__(self, folder: Path):
        ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
        self.url = f"http://127.0.0.1:{ports['s3']}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ENDPOINT_URL_S3": self.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        """With these variables, a client contacts this server and nothing else."""
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        # By default, each new bucket waits for seven new volumes.
        (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
        command = [
            programs.seaweedfs(),
            "server",
            f"-dir={folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.electionTimeout=1s",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=200",
            "-volume.minFreeSpace=0",
            "-volume.preStopSeconds=0",
            "-s3",
            f"-s3.config={folder / 's3.json'}",
            "-s3.ip.bind=127.0.0.1",
            "-s3.port.iceberg=0",
            # The path of a socket may be only about 100 bytes long, so these are relative to `cwd`.
            "-s3.localSocket=s3.sock",
            "-filer.localSocket=filer.sock",
            *(f"-{name}.port={port}" for name, port in ports.items()),
            *(f"-{name}.port.grpc={free_port()}" for name in ports),
        ]
        self.process = Process("seaweedfs", command, folder, self._stores, cwd=folder)
        self._numbers = count()
        self._patch = pytest.MonkeyPatch()

    def __enter__(self):
        for name, value in self.environment.items():
            self._patch.setenv(name, value)
        self.filesystem = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region=REGION,
            endpoint_override=self.url,
            allow_bucket_creation=True,
            request_timeout=60,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),
        )
        self.process.start()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self._patch.undo()

    def bucket(self) -> str:
        """Make an empty bucket, and return its name."""
        self.filesystem.create_dir(name := f"logs-{next(self._numbers)}")
        return name

    def put(self, path: str, content: bytes) -> None:
        with self.filesystem.open_output_stream(path, compression=None) as stream:
            stream.write(content)

    def _stores(self) -> bool:
        try:
            self.filesystem.create_dir("ready")
            self.put("ready/probe", b"x" * 10_000)
        except OSError:
            return False
        return True
