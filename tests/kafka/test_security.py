"""TLS and SASL on a real broker."""

import pytest

from tests.servers.base import fresh_name
from tests.servers.certificates import make_certificates
from tests.site import Site
from tokenbus import OutageError

PROFILE = '[profiles.greet]\nhandler = "steps:nothing"'


@pytest.fixture
def secured(own_kafka, tmp_path, monkeypatch):
    monkeypatch.setenv("KAFKA_PASSWORD", own_kafka.password)
    login = {"username": own_kafka.user, "password": "${KAFKA_PASSWORD}", "ca_file": str(own_kafka.ca_file)}
    with Site(tmp_path, bus=own_kafka.secure_url, namespace=fresh_name()) as site:

        def configure(bus=own_kafka.secure_url, **changes):
            settings = {
                f"kafka.{name}": value for name, value in (login | changes).items() if value is not None
            }
            site.stores |= {"bus": bus, "kafka.partitions": 1, **settings}
            return site

        yield configure


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_a_run_with_each_login(secured, mechanism):
    assert secured(sasl_mechanism=mechanism).open(PROFILE).run("greet").state == "done"


def test_a_run_with_a_client_certificate(secured, own_kafka):
    site = secured(own_kafka.mutual_url, username=None, password=None, cert_file=str(own_kafka.pem))
    assert site.open(PROFILE).run("greet").state == "done"


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-512"])
def test_a_wrong_password_is_named_and_not_shown(secured, monkeypatch, mechanism):
    monkeypatch.setenv("KAFKA_PASSWORD", "not-the-password")
    site = secured(sasl_mechanism=mechanism)
    site.write(PROFILE, "")
    said = site.command("publish", "greet", status=1).stderr
    assert "it refused the login; check username, password" in said
    assert "not-the-password" not in said
    assert said.count("\n") == 1


def refusal(site):
    with pytest.raises(OutageError) as caught:
        site.open(PROFILE).publish("greet")
    return caught.value.cause


def test_a_certificate_from_another_authority_is_named(secured, tmp_path):
    authority, _ = make_certificates(tmp_path)
    assert "its certificate is not trusted" in refusal(secured(ca_file=authority.name))


def test_a_certificate_for_another_host_is_named(secured, own_kafka):
    cause = refusal(secured(own_kafka.secure_url.replace("127.0.0.1", "localhost")))
    assert "its certificate is not trusted (Hostname mismatch" in cause


def test_a_missing_client_certificate_is_named(secured, own_kafka):
    assert "cert_file" in refusal(secured(own_kafka.mutual_url, username=None, password=None))


def test_a_missing_login_is_named(secured):
    assert "login under [kafka]" in refusal(secured(username=None, password=None))


def test_no_tls_for_a_port_that_wants_it_is_named(secured):
    assert "tls" in refusal(secured(tls=False))


def test_tls_for_a_plain_port_is_named(secured, own_kafka):
    assert "tls" in refusal(secured(own_kafka.url))
