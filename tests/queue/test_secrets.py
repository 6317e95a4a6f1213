"""The login and the query of a URL are never shown."""

import logging

import pytest

from rollq import Client, RollqError
from rollq_schemas.text import redact
from rollq_worker.settings import StartupError, load_settings


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://TOKEN@host/a", "http://***@host/a"),
        ("redis://user:p/a@ss@host:6379/0", "redis://***@host:6379/0"),
        ("redis://:pa?ss@host", "redis://***?***"),
        ("https://host/a?sv=1&sig=a/b%3D", "https://host/a?***"),
        ("https://host:443/a?who=a@b&key=K", "https://***?***"),
        ("https://host?TOKEN", "https://host?***"),
        ("unix:///run/r.sock?password=P", "unix:///run/r.sock?***"),
        ("zip://a/b::https://T@host/c.zip?k=K", "zip://a/b::https://***@host/c.zip?***"),
        ("no (url='s3://b/a?api_key=K'), nor gs://T@b.", "no (url='s3://b/a?***'), nor gs://***@b."),
        ("Max retries exceeded with url: /a?key=K (timeout)", "Max retries exceeded with url: /a?*** (timeout)"),
        ("abfs://account:KEY@host/a", "abfs://***@host/a"),
        ("cannot read http://me:it's my word@host/a", "cannot read http://***@host/a"),
        ("http://me::word@host/a", "http://***@host/a"),
        ("http://host/my model (1)?sig=K", "http://host/my model (1)?***"),
    ],
)
def test_every_login_and_query_is_masked(text, shown):
    assert redact(text) == redact(shown) == shown


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/run@1/step",
        "hf://gpt2@main",
        "org/name@revision",
        "abfs://container@account.dfs.core.windows.net/run",
        "zip://m@1::file:///data/a@b.zip",
        "http://host:8000 and http://[::1]:8000 have no org/name@main",
        "s3://bucket: it has no org/name@main",
        "is it at http://host:8000? Or add ?durable=false to the URL",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("redis:/:SECRET@host.invalid", "is not a Redis URL"),
        ("redis:///:SECRET@host.invalid", "is not a Redis URL"),
        ("redis://:SECRET@host.invalid/queue", "is not a Redis URL"),
        ("redis://:SECRET@host.invalid?durabel=false", "unknown option.*durabel"),
        ("redis+sentinel://:SECRET@host.invalid/main?durabel=false", "unknown option.*durabel"),
    ],
)
def test_a_mistyped_url_is_refused_before_any_connection(url, words):
    with pytest.raises(RollqError, match=words) as caught:
        Client(url)
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize("name", ["model", "store"])
@pytest.mark.parametrize(
    "url",
    [
        "sftp://user:SECRET@host.invalid/run",
        "sftp:/user:SECRET@host.invalid/run",
        " sftp://user:SECRET@host.invalid/run",
        '"https://host.invalid/run?sig=SECRET"',
        "simplecache::https://the user:1 SECRET@host.invalid/run",
        "https://host.invalid/my run?SECRET",
    ],
)
def test_a_worker_refuses_a_url_whose_secret_would_go_into_redis(name, url):
    for given in ([f"--{name}", url], {}), ([], {f"ROLLQ_{name.upper()}": url}):
        with pytest.raises(StartupError, match=f"--{name} holds a secret.*through the environment") as caught:
            load_settings(*given)
        assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    "url", ["/runs/a?lr=3", "file:///runs/a?lr=3", "run:1@2", "s3://bucket/my run@1", "zip://m::file:///a@b.zip"]
)
def test_a_path_that_only_looks_like_a_secret_is_taken(url):
    settings = load_settings(["--model", url, "--store", url], {})
    assert settings.model == settings.store == url


async def test_status_names_a_local_folder_exactly_so_that_weights_in_use_are_kept(client, fleet, tmp_path):
    await fleet.start()
    folder = tmp_path / "run?lr=3"
    folder.mkdir()
    await client.update_weights(1, folder)
    status = await client.status()
    assert str(folder) in status.workers[0].sources
    assert status.publications[0].source == str(folder)


def test_errors_logs_and_reprs_are_masked_whoever_writes_them(caplog):
    url = "rediss://SECRET@host.invalid?password=SECRET"
    logging.getLogger("rollq").warning("cannot read %s", url)
    for text in (caplog.text, str(RollqError(url)), repr(RollqError(url)), repr(Client(url))):
        assert "host.invalid" in text and "SECRET" not in text
