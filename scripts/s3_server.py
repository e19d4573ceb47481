"""A real S3 server on loopback, MinIO, for the cluster tests and the chaos run.

scripts/test_cluster.sh installs it, into .s3-server or $DPD_S3_SERVER.
"""

import contextlib
import http.client
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
_START_SECONDS = 60


def find_program() -> Path:
    """The server's executable. Raises `FileNotFoundError`, with the remedy, if it isn't installed."""
    program = Path(os.environ.get("DPD_S3_SERVER") or Path(__file__).parent.parent / ".s3-server", "bin", "minio")
    if not program.is_file():
        raise FileNotFoundError(
            f"{program} is missing. Run scripts/test_cluster.sh once, or set DPD_S3_SERVER to where that installed it."
        )
    return program.resolve()


class S3Server:
    """Runs inside a `with` block, on a free port, with random credentials and its data in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.key, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        with socket.socket() as free:
            free.bind((HOST, 0))
            self.port: int = free.getsockname()[1]
        self.endpoint = f"http://{HOST}:{self.port}"
        self._program = find_program()
        self._folder = folder
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        """Start it unless it runs, always with the same port, credentials and data, and wait until it serves."""
        if self._process is not None and self._process.poll() is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        settings = {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": self.key,
            "MINIO_ROOT_PASSWORD": self.secret,
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_BROWSER": "off",
            # Otherwise it sets aside gigabytes of memory.
            "MINIO_CI_CD": "on",
        }
        command = [self._program, "server", "--quiet", "--address", f"{HOST}:{self.port}", self._folder / "data"]
        log = self._folder / "server.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command, env=settings, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        deadline = time.monotonic() + _START_SECONDS
        while not self._is_serving():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the S3 server didn't start:\n{log.read_text()[-2000:]}")
            time.sleep(0.02)

    def kill(self) -> None:
        """End it without warning, as a crash would."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def client(self) -> Any:
        """A botocore client of its own, to look at or tamper with what is stored."""
        import botocore.config
        import botocore.session

        return botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=self.key,
            aws_secret_access_key=self.secret,
            config=botocore.config.Config(proxies={}),
        )

    def make_bucket(self) -> str:
        """The URL of a new, empty bucket."""
        name = f"bucket-{secrets.token_hex(6)}"
        with contextlib.closing(self.client()) as client:
            client.create_bucket(Bucket=name)
        return f"s3://{name}"

    @contextlib.contextmanager
    def in_environment(self) -> Iterator[None]:
        """Meanwhile, s3:// URLs lead to this server and nowhere else, here and in the processes that start from here.

        The fork server of `local_ranks` keeps the environment that it began with, so it must begin inside the block.
        """
        settings = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "*",
        }
        names = [name for name in os.environ if name.upper().startswith(("AWS_", "FSSPEC_"))]
        names += [name for name in os.environ if name.upper().endswith("_PROXY") and name not in names]
        before = {name: os.environ.pop(name) for name in names}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                os.environ.pop(name, None)
            os.environ.update(before)

    def _is_serving(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
            try:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == http.HTTPStatus.OK
            except (OSError, http.client.HTTPException):
                return False
