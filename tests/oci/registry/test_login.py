"""Passwords, tokens and TLS against the real registry, and where credentials must not go."""

import json
import shutil

import pytest

from snapfs.errors import SnapfsError
from snapfs.oci.registry import transport
from tests.oci.registry.servers import BASIC, IDENTITY, Front, pull
from tools.registry import PASSWORD, USER

LOGIN = {"auth": BASIC.removeprefix("Basic ")}


@pytest.fixture
def secure(with_tls, issued, configure, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(issued.certificate.with_name("authority.pem")))
    configure(auths={with_tls.host: LOGIN})
    return with_tls


@pytest.fixture
def remote(monkeypatch):
    """Make snapfs take 127.0.0.1 for another machine."""
    monkeypatch.setattr(transport, "is_loopback", lambda host: False)


@pytest.mark.parametrize("kind", ["with_password", "with_tokens"])
def test_a_login_is_needed_and_a_wrong_one_is_never_shown(
    kind, request, tokens, configure, cli, expected, docker_config
):
    server = request.getfixturevalue(kind)
    with pytest.raises(SnapfsError, match=f"without a login.*docker login.*{docker_config}"):
        pull(server)
    command = "--log-level=debug", "publish", "a", f"--rootfs=docker://{server.host}/team/app"
    configure(auths={server.host: {"username": USER, "password": "hunter2"}})
    message = cli.fails(*command)
    assert f"credentials from {docker_config}" in message and "password may be wrong" in message
    configure(auths={server.host: LOGIN})
    done = cli("--json", *command)
    assert json.loads(done.stdout)["id"] == expected
    secrets = "hunter2", PASSWORD, LOGIN["auth"], *tokens.issued
    assert not [secret for secret in secrets if secret in message + done.stderr]


def test_a_public_image_takes_one_token_even_if_a_helper_is_missing(
    with_tokens, tokens, expected, configure, caplog
):
    configure(credsStore="snapfs-test-missing")
    assert pull(with_tokens, "public/app")["id"] == expected and len(tokens.issued) == 1
    assert "without a login: docker-credential-snapfs-test-missing" in caplog.text
    with pytest.raises(SnapfsError, match=r"denied access.*snapfs-test-missing.*Put it on PATH"):
        pull(with_tokens)


@pytest.mark.parametrize("way", ["identitytoken", "helper", "registrytoken"])
def test_a_stored_token_logs_in(way, with_tokens, tokens, configure, helper, expected):
    if way == "helper":
        helper("cloud", f"""echo '{{"Username": "<token>", "Secret": "{IDENTITY}"}}'""")
        configure(credHelpers={with_tokens.host: "cloud"})
    else:
        token = IDENTITY if way == "identitytoken" else tokens.sign("the registry", "team/app")
        configure(auths={with_tokens.host: {way: token}})
    assert pull(with_tokens)["id"] == expected and len(tokens.issued) == 1


def test_a_token_that_is_refused_in_the_middle_is_replaced_once(
    with_tokens, tokens, serve, expected
):
    front = serve(Front(with_tokens.port))

    def revoke(request):
        is_first = tokens.issued and tokens.issued[0] in request.headers.get("Authorization", "")
        if is_first and len(front.seen) > 3:  # The challenge, the manifest and the configuration.
            return request.reply(*request.upstream(with_tokens.port, without=["Authorization"]))
        return False

    front.answer.fault = revoke
    assert pull(front, "public/app")["id"] == expected and len(tokens.issued) == 2


def test_an_expired_token_is_not_sent(with_tokens, tokens, serve, expected):
    tokens.expires_in = 1e-9
    front = serve(Front(with_tokens.port))
    assert pull(front, "public/app")["id"] == expected
    sent = [headers["Authorization"] for _, headers in front.seen[1:]]
    assert len(set(sent)) == len(sent) == 5


def test_a_secret_that_the_registry_repeats_is_hidden(with_password, serve, configure):
    front = serve(Front(with_password.port))
    front.answer.fault = lambda request: (
        "Authorization" in request.headers
        and request.reply(403, {"errors": [{"message": f"no {BASIC} {PASSWORD}\x1b"}]})
    )
    configure(auths={front.host: LOGIN})
    with pytest.raises(SnapfsError, match=r"HTTP 403: no Basic \*\*\* \*\*\*\\x1b"):
        pull(front)


@pytest.mark.parametrize("tls", [False, True])
def test_a_redirect_carries_credentials_only_within_the_registry(
    tls, with_password, front, serve, configure, expected, secure, issued
):
    entrance = serve(Front(with_password.port), issued if tls else None)

    def redirect(request):
        if "/blobs/" not in request.path:
            return False
        if request.path.endswith("?again"):
            assert request.headers["Authorization"] == BASIC
            return request.reply(307, headers={"Location": f"http://{front.host}{request.path}"})
        return request.reply(302, b"moved", {"Location": "?again"})

    entrance.answer.fault = redirect
    configure(auths={entrance.host: LOGIN})
    assert pull(entrance)["id"] == expected
    assert [headers.get("Authorization") for _, headers in front.seen] == [None] * 4


def test_the_challenge_of_a_redirects_target_is_not_answered(with_tokens, tokens, front, configure):
    front.answer.fault = lambda request: request.reply(
        307, headers={"Location": f"http://{with_tokens.host}{request.path}?Signature=hunter2"}
    )
    configure(auths={front.host: LOGIN})
    with pytest.raises(SnapfsError, match=f"redirects to {with_tokens.host}.* 401") as raised:
        pull(front)
    assert not tokens.issued and "hunter2" not in str(raised.value)


def test_an_identity_token_follows_no_redirect_to_another_server(front, serve, configure):
    other = serve(lambda request: request.reply(500))
    headers = {"WWW-Authenticate": f'Bearer realm="http://{front.host}/token"'}
    headers["Location"] = f"http://{other.host}/token"
    front.answer.fault = lambda it: it.reply(307 if it.body else 401, headers=headers)
    configure(auths={front.host: {"identitytoken": IDENTITY}})
    with pytest.raises(SnapfsError, match="redirects the login"):
        pull(front)
    assert not other.seen


def test_a_private_authority_must_be_named(secure, issued, expected, monkeypatch, home):
    assert pull(secure)["id"] == expected
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(SnapfsError, match=r"certificate of .* is not trusted.*SSL_CERT_FILE"):
        pull(secure)
    (folder := home / "certs.d" / secure.host).mkdir(parents=True)
    shutil.copy(issued.certificate.with_name("authority.pem"), folder / "ca.crt")
    assert pull(secure)["id"] == expected


def test_only_loopback_may_use_plain_http(remote, front, monkeypatch):
    monkeypatch.setenv("SNAPFS_RETRY_DEADLINE", "0.1s")
    with pytest.raises(SnapfsError, match="only loopback may use HTTP"):
        pull(front)
    assert not front.seen


@pytest.mark.parametrize("status", [307, 401])
def test_a_remote_registry_leads_to_no_plain_http(status, remote, secure, issued, front, serve):
    url = f"http://{front.host}/v2/team/app/manifests/latest"
    headers = {"Location": url, "WWW-Authenticate": f'Bearer realm="{url}"'}
    with pytest.raises(SnapfsError, match="plain HTTP is only for a registry on loopback"):
        pull(serve(lambda request: request.reply(status, headers=headers), issued))
    assert not front.seen


def test_a_proxy_is_used_except_for_loopback_and_no_proxy(
    secure, serve, expected, monkeypatch, request
):
    proxy = serve(
        lambda it: it.tunnel(secure.port) if "Proxy-Authorization" in it.headers else it.reply(407)
    )
    monkeypatch.setenv("HTTPS_PROXY", f"http://{proxy.host}")
    assert pull(secure, ref="loopback")["id"] == expected and not proxy.seen
    request.getfixturevalue("remote")
    with pytest.raises(SnapfsError, match=r"proxy refused .*407.*https_proxy"):
        pull(secure)
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:secret@{proxy.host}")
    assert pull(secure)["id"] == expected
    assert {path for path, _ in proxy.seen} == {secure.host}
    proxy.seen.clear()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert pull(secure)["id"] == expected and not proxy.seen
