"""OAUTHBEARER on a real broker, which takes unsigned tokens and ends a session when its token expires."""

import logging
import time

import pytest

from tests.servers.base import fresh_name
from tests.site import Site, until
from tokenbus import OutageError, TokenbusError, UsageError

PROFILE = '[profiles.greet]\nhandler = "steps:greet"'
GREET = "def greet(job): note(job.read().decode())"
PROVIDERS = """\
import base64, json, time
from pathlib import Path

HERE = Path(__file__).parent


def issue(seconds=600, user="tokenbus"):
    now = time.time()
    parts = {"alg": "none"}, {"sub": user, "iat": now - 60, "exp": now + seconds}
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
    token = ".".join(encoded) + "."
    with open(HERE / "issued", "a") as file:
        print(token, now + seconds, file=file)
    return token


def like_msk(): return issue(), 1_900_000_000_000
async def like_confluent(): return issue(user="pooled"), {"logicalCluster": "lkc-1", "identityPoolId": "p-1"}
def wrong_cluster(): return issue(user="pooled"), {"logicalCluster": "lkc-2"}
def expired(): return issue(-30)
def raising(): raise ValueError(f"cannot cache {issue()}")
def whole_reply(): return {"access_token": issue()}
def with_prefix(): return f"Bearer {issue()}"
def bad_extension(): return issue(), {"logical_cluster": "lkc-1"}
def needs_region(region): return issue()
def hanging(): time.sleep(600)


def brief():
    if (HERE / "down").exists():
        raise ConnectionError("the identity provider is down")
    return expired() if (HERE / "revoked").exists() else issue(1)
"""


@pytest.fixture
def logging_in(own_kafka, tmp_path):
    (tmp_path / "auth.py").write_text(PROVIDERS)
    (tmp_path / "broken.py").write_text("import no_such_signer")
    with Site(tmp_path, bus=own_kafka.secure_url, namespace=fresh_name()) as site:

        def configure(provider):
            site.stores |= {
                "kafka.partitions": 1,
                "kafka.ca_file": str(own_kafka.ca_file),
                "kafka.sasl_mechanism": "OAUTHBEARER",
                "kafka.token_provider": provider,
            }
            site.write(PROFILE, GREET)
            return site

        yield configure


def issued(site):
    """Each token that the provider has given, with the time at which it expires."""
    file = site.folder / "issued"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {token: float(expiry) for token, expiry in map(str.split, lines)}


def shows_a_token(site, text):
    return any(token.split(".")[1] in text for token in issued(site))


def outlive_the_sessions(site):
    last = max(issued(site).values())
    until(lambda: time.time() > last + 0.1)


def test_a_run_with_an_async_provider_and_extensions(logging_in):
    site = logging_in("auth:like_confluent")
    done = site.command("run", "greet", "-", input="hello")
    assert site.notes() == ["hello"]
    assert len(issued(site)) > 1 and not shows_a_token(site, done.stdout + done.stderr)


def test_no_token_is_in_a_debug_log(logging_in, caplog):
    site = logging_in("auth:like_msk")
    with caplog.at_level(logging.DEBUG):
        site.open(PROFILE, GREET).publish("greet")
    assert "Authenticated via OAUTHBEARER" in caplog.text
    assert not shows_a_token(site, caplog.text)


def test_check_names_a_refused_token_and_does_not_show_it(logging_in):
    site = logging_in("auth:expired")
    said = site.command("check", status=1).stderr
    assert "it refused the token from auth:expired" in said and "invalid_token" in said
    assert said.count("\n") == 1 and not shows_a_token(site, said)


@pytest.mark.parametrize(
    ("provider", "cause"),
    [
        (
            "auth:raising",
            "the token provider auth:raising is unavailable: it raised ValueError: cannot cache",
        ),
        ("auth:whole_reply", "it returned dict; return a str"),
        ("auth:with_prefix", "its token is empty, or holds spaces"),
        ("auth:bad_extension", "the name of an extension takes only letters"),
        ("auth:wrong_cluster", "it refused the token .*logicalCluster"),
        ("missing:token", 'there is no module "missing" .*missing.py'),
        ("broken:token", "fails to import: ModuleNotFoundError: No module named 'no_such_signer'"),
        ("auth:isue", 'has no function "isue".*issue'),
        ("auth:needs_region", "must be a function that takes no arguments"),
    ],
)
def test_a_faulty_provider_is_named(logging_in, own_kafka, provider, cause):
    if provider == "auth:wrong_cluster" and not own_kafka.has_plugins:
        pytest.skip("only the broker's plugin looks at extensions")
    site = logging_in(provider)
    with pytest.raises(TokenbusError, match=cause) as caught:
        site.open(PROFILE, GREET).publish("greet")
    assert not shows_a_token(site, str(caught.value))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("provider", "status", "cause"),
    [
        ("missing:token", 2, 'there is no module "missing"'),
        ("auth:raising", 1, "it raised ValueError"),
        ("auth:hanging", 1, "it gave no token within 8 seconds"),
    ],
)
def test_check_names_a_faulty_provider(logging_in, provider, status, cause):
    site = logging_in(provider)
    said = site.command("check", status=status, timeout=60).stderr
    assert cause in said and "Traceback" not in said and not shows_a_token(site, said)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ('sasl_mechanism = "OAUTHBEARER"', "needs token_provider"),
        ('token_provider = "auth:issue"', 'needs sasl_mechanism = "OAUTHBEARER"'),
        ('sasl_mechanism = "OAUTHBEARER"\ntoken_provider = "auth"', 'write it as "module:function"'),
        ('sasl_mechanism = "OAUTHBEARER"\ntoken_provider = "a:b"\nusername = "me"', "takes no username"),
    ],
)
def test_settings_that_do_not_fit_are_refused(embedded, settings, cause):
    with pytest.raises(UsageError, match=cause):
        embedded.open(f"[kafka]\n{settings}")


def test_a_publisher_and_a_worker_outlive_their_tokens(logging_in):
    site = logging_in("auth:brief")
    project, worker = site.open(PROFILE, GREET), site.start("work", "--processes", 1)
    project.publish("greet", "first")
    until(site.notes)
    outlive_the_sessions(site)
    project.publish("greet", "second")
    project.publish(site.prefix + "new", "to a topic that has to be created")
    until(lambda: site.notes() == ["first", "second"])
    assert project.status().ok
    assert "unavailable" not in worker.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("down", "the identity provider is down"), ("revoked", "it refused the token")]
)
def test_a_worker_waits_while_it_gets_no_good_token(logging_in, fault, cause):
    site = logging_in("auth:brief")
    project, worker = site.open(PROFILE, GREET), site.start("work", "--processes", 1)
    project.publish("greet", "before")
    until(site.notes)
    site.touch(fault)
    until(lambda: cause in worker.log.read_text())
    with pytest.raises(OutageError, match=cause):
        project.tail("greet")

    (site.folder / fault).unlink()
    site.command("publish", "greet", "-", input="after")
    until(lambda: site.notes() == ["before", "after"])
    assert "Traceback" not in worker.log.read_text() and not shows_a_token(site, worker.log.read_text())
