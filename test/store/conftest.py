import secrets
import sys

import pytest


@pytest.fixture(scope="module")
def s3_server():
    from s3_mock import S3

    with S3() as mock:
        yield mock
    # vLLM looks into every module's attributes when an engine starts, and Flask's raise outside of a request.
    for name in [name for name in sys.modules if name.startswith(("flask", "moto", "s3_mock"))]:
        del sys.modules[name]


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The mock, with the ``url`` of a new store in it."""
    from s3_mock import BUCKET, environment

    for name, value in environment(s3_server.endpoint).items():
        monkeypatch.setenv(name, value)
    s3_server.url = f"s3://{BUCKET}/{secrets.token_hex(4)}/run"
    s3_server.before = s3_server.after = lambda method, path: None
    return s3_server


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return str(tmp_path / "a store") if request.param == "folder" else request.getfixturevalue("s3").url
