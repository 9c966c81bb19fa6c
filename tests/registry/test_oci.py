"""What is particular to OCI registries: logins, copies, and swapping a tag."""

import base64
import itertools
import json
import os
import random
import shutil
import ssl
import subprocess
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlsplit

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding

from kernelpkg.errors import InputError, RegistryError
from kernelpkg.registry import open_registry
from kernelpkg.registry.oci import swap
from kernelpkg.registry.oci.login import DOCKER_HUB, Login, find_login
from kernelpkg.settings import load_settings
from kernelpkg.threads import in_parallel
from tests.support import server as faults
from tests.support.bundles import publish, write_module
from tests.support.oci import serving_oci
from tests.support.program import eventually, finish, kernelpkg, report, start
from tests.support.s3 import free_ports, listens
from tests.support.server import Handler, Request, serving

SECRET = "s3cret"
BCRYPT_OF_SECRET = "$2b$04$y.Y9itEys3qWbmGuEDM1u.tT0UZ0G.p79pQOvb9UuNTntspWY/RFa"
PAIR = base64.b64encode(f"me:{SECRET}".encode()).decode()


@pytest.fixture(autouse=True)
def docker(tmp_path, monkeypatch):
    """Writes Docker's config. Its credential helper `test` knows one host: that in $KNOWN."""
    (folder := tmp_path / "docker").mkdir()
    (folder / "docker-credential-test").write_text(
        f"""#!/bin/sh
        [ "$1 $(cat)" = "get $KNOWN" ] || {{ echo credentials not found in keychain; exit 1; }}
        echo '{{"Username": "me", "Secret": "{SECRET}"}}'
        """
    )
    (folder / "docker-credential-test").chmod(0o755)
    monkeypatch.setenv("DOCKER_CONFIG", str(folder))
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    return lambda **config: (folder / "config.json").write_text(json.dumps(config))


def test_where_a_login_is_found(docker, monkeypatch):
    assert find_login("host", 5) is None
    docker(auths={"https://index.docker.io/v1/": {"auth": PAIR}, "https://host/v2/": {}})
    assert (find_login(DOCKER_HUB, 5), find_login("host", 5)) == (Login("me", SECRET), None)

    monkeypatch.setenv("KNOWN", "host:5000")
    docker(credsStore="test", credHelpers={"other": "missing"})
    assert (find_login("host:5000", 5), find_login("host", 5)) == (Login("me", SECRET), None)
    with pytest.raises(RegistryError, match="docker-credential-missing cannot be run"):
        find_login("other", 5)
    docker(auths={"host": {"auth": base64.b64encode(SECRET.encode()).decode()}})
    with pytest.raises(RegistryError, match=r"config\.json: it is malformed"):
        find_login("host", 5)


def test_a_helpers_empty_answer_is_no_login(docker, tmp_path):
    answer = json.dumps({"ServerURL": "host", "Username": "", "Secret": ""})
    (tmp_path / "docker/docker-credential-test").write_text(f"#!/bin/sh\necho '{answer}'")
    docker(credsStore="test", auths={"other": {"auth": PAIR}})
    assert (find_login("host", 5), find_login("other", 5)) == (None, Login("me", SECRET))


@pytest.mark.parametrize("rest", ["", "/Kernels", "/kernels:v1", "/kernels@sha256:0", ":99999/a"])
def test_a_malformed_url(rest):
    with pytest.raises(InputError, match="is not of the form"):
        open_registry(f"oci://127.0.0.1{rest}", load_settings())


class Stopped(Exception):
    pass


class UnevenBoard:
    """Tags in memory. Any step may be slow, and any may be its writer's last."""

    def __init__(self, seed):
        self.tags, self.marks, self.random = {}, set(), random.Random(seed)
        self.risk = 0.01

    def _step(self):
        time.sleep(0.03 if self.random.random() < 0.01 else self.random.random() / 5000)
        if self.random.random() < self.risk:
            raise Stopped

    def get(self, tag):
        self._step()
        return self.tags.get(tag)

    def set(self, tag, value):
        self._step()
        self.tags[tag] = value

    def mark(self, name):
        self._step()
        self.marks.add(name)

    def is_marked(self, name):
        self._step()
        return name in self.marks


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
def test_no_swap_that_succeeded_is_lost(seed):
    board = UnevenBoard(seed)

    def append(word):
        try:
            while not swap.swap(board, "tag", old := board.get("tag"), (old or b"") + word):
                pass
        except Stopped:
            return None
        return word

    done = in_parallel(append, [b"<%d>" % number for number in range(40)], 8)
    board.risk = 0
    append(b"<last>")
    assert any(done)
    assert [word for word in done if word and word not in board.tags["tag"]] == []


class Gateway(Handler):
    """Passes requests on to the registry at `server.behind`, unless they meet a fault."""

    def do_GET(self):
        self.server.requests.append(Request(self.path, dict(self.headers)))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.fault_for(f"{self.command} {self.path}")(self)

    do_HEAD = do_POST = do_PUT = do_GET

    def content(self):
        with closing(HTTPConnection(self.server.behind)) as connection:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            self.location = answer.headers["Location"]
            return answer.status, answer.read()

    def reply(self, *arguments, **headers):
        if location := vars(self).pop("location", None):
            headers["Location"] = location
        super().reply(*arguments, **headers)


@pytest.fixture
def gateway(registry):
    with serving_oci(registry) as host, serving(registry, handler=Gateway) as gateway:
        gateway.behind = host
        yield gateway


@pytest.mark.slow
def test_a_writer_that_is_held_up_at_any_request_loses_nothing(gateway):
    settings = load_settings()

    def append(host, step, word):
        to = open_registry(f"oci://{host}/step{step}", settings)
        while True:
            revision, old = to.store.revision("file"), to.read("file") or b""
            if word in old or to.store.swap("file", old + word, revision):
                return open_registry(f"oci://{gateway.behind}/step{step}", settings).read("file")

    for step in itertools.count():

        def overtake(handler, step=step):
            for word in (b"b", b"c"):
                append(gateway.behind, step, word)
            faults.honest(handler)

        append(gateway.behind, step, b"a")
        gateway.heal()
        gateway.inject(faults.honest, times=step)
        gateway.inject(overtake)
        gateway.requests.clear()
        result = append(gateway.host, step, b"d")
        if len(gateway.requests) <= step:
            break
        assert sorted(result) == sorted(b"abcd"), step
    assert step > 15


@pytest.mark.slow
def test_faults_are_retried_as_for_any_store(gateway, key, tmp_path):
    def lose_the_answer(handler):
        handler.content()
        faults.reset(handler)

    url = f"oci://{gateway.host}/kernels"
    gateway.inject(faults.status(403), "POST ")
    gateway.inject(faults.status(429, Retry_After=1), "PUT /v2/kernels/manifests/blobs-")
    gateway.inject(lose_the_answer, "PUT /v2/kernels/manifests/index-data", times=2)
    listing = publish(write_module(tmp_path / "m"), url, keys=[key])

    download = ("download-kernels", "data==1.0", "--registry", url)
    gateway.inject(faults.cut_halfway, listing.blobs[0].sha256)
    kernelpkg(*download)
    assert "Range" in gateway.requests[-1].headers
    gateway.inject(faults.drip, "/manifests/", faults.ALWAYS)
    slow = kernelpkg("list", "--registry", url, env={"KERNELPKG_TIMEOUT": "0.5"}, code=1)
    assert "no answer in time" in slow.stderr


@pytest.mark.slow
@pytest.mark.parametrize("tag", ["blobs-", "index-data", "catalog"])
def test_a_blob_that_another_publisher_is_uploading_again(gateway, key, tmp_path, tag):
    errors = {"errors": [{"code": "DIGEST_INVALID"}, {"code": "MANIFEST_BLOB_UNKNOWN"}]}
    body, url = json.dumps(errors).encode(), f"oci://{gateway.host}/kernels"
    gateway.inject(lambda handler: handler.reply(400, body), f"PUT /v2/kernels/manifests/{tag}")
    publish(write_module(tmp_path / "m"), url, keys=[key])
    (row,) = report("list", "--registry", url)["bundles"]
    assert row["versions"] == ["1.0"]


@pytest.mark.slow
def test_twenty_publishers_of_one_module(registry, key, tmp_path):
    with serving_oci(registry) as host:
        url, module = f"oci://{host}/kernels", write_module(tmp_path / "m")
        command = ("-m", "kernelpkg", "build", module, "--publish", url, "--key", key, "--label")
        caches = ({"KERNELPKG_CACHE": tmp_path / f"cache{n}"} for n in range(20))
        for publisher in [start(*command, n, env=env) for n, env in enumerate(caches)]:
            finish(publisher)
        (row,) = report("list", "--registry", url)["bundles"]
    assert sorted(map(int, row["versions"])) == list(range(20))


@pytest.mark.slow
def test_a_repository_survives_a_copy_and_garbage_collection(registry, key, tmp_path):
    if not shutil.which("skopeo"):
        pytest.skip("needs skopeo on PATH")
    name = "team/" + "x" * 200
    with serving_oci(tmp_path / "source") as source, serving_oci(registry) as copy:
        publish(write_module(tmp_path / "a", name), f"oci://{source}/kernels", keys=[key])
        sync = "skopeo --insecure-policy sync --src docker --dest docker"
        sync += f" --src-tls-verify=false --dest-tls-verify=false {source}/kernels {copy}/site"
        subprocess.run(sync.split(), check=True)
    collect = ["docker-registry", "garbage-collect", "--delete-untagged", registry / "config.yml"]
    subprocess.run(collect, check=True)
    with serving_oci(registry) as copy:
        url = f"oci://{copy}/site/kernels"
        publish(write_module(tmp_path / "b", name, "2", {"b": b"b"}), url, keys=[key])
        kernelpkg("download-kernels", f"{name}==1.0", f"{name}==2", "--registry", url)


@pytest.mark.slow
def test_crane_copies_a_repository_to_its_own_server(registry, key, tmp_path):
    if not shutil.which("crane"):
        pytest.skip("needs crane on PATH")
    (port,) = free_ports(1)
    copy = f"127.0.0.1:{port}/copy"
    serve = "crane", "registry", "serve", "--address", f"127.0.0.1:{port}"
    with serving_oci(registry) as source, subprocess.Popen(serve) as server:
        try:
            eventually(lambda: listens(port))
            publish(write_module(tmp_path / "a"), f"oci://{source}/kernels", keys=[key])
            subprocess.run(["crane", "copy", "--all-tags", f"{source}/kernels", copy], check=True)
            newer = write_module(tmp_path / "b", "data", "2", {"b": b"b"})
            publish(newer, f"oci://{copy}", keys=[key])
            kernelpkg("download-kernels", "data==1.0", "data==2", "--registry", f"oci://{copy}")
        finally:
            server.kill()


@pytest.mark.slow
def test_a_password(docker, registry, key, tmp_path):
    (tmp_path / "htpasswd").write_text(f"me:{BCRYPT_OF_SECRET}\n")
    auth = {"htpasswd": {"realm": "tests", "path": str(tmp_path / "htpasswd")}}
    with serving_oci(registry, auth) as host, serving(tmp_path) as proxy:
        url, env = f"oci://{host}/kernels", {"KNOWN": host, "HTTP_PROXY": proxy.url}
        build = ("build", write_module(tmp_path / "m"), "--publish", url, "--key", key)
        assert f"docker login {host}" in kernelpkg(*build, code=1).stderr
        docker(credHelpers={host: "test"})
        kernelpkg(*build, env=env)
        docker(auths={host: {"auth": PAIR}})
        assert (
            SECRET not in kernelpkg("download-kernels", "data==1.0", "--registry", url, "-v").stderr
        )
    assert not proxy.requests


class TokenService(Handler):
    """Lets anyone pull, and the holder of the password or the refresh token push."""

    def do_GET(self):
        self.server.requests.append(Request(self.path, dict(self.headers)))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        asked = {
            name: value for name, (value,) in parse_qs(body or urlsplit(self.path).query).items()
        }
        is_known = self.headers["Authorization"] == f"Basic {PAIR}"
        is_known |= asked.get("refresh_token") == SECRET
        kind, name, actions = asked["scope"].split(":")
        access = {
            "type": kind,
            "name": name,
            "actions": actions.split(",") if is_known else ["pull"],
        }
        claims = {"iss": "tests", "aud": asked["service"], "exp": 2**32, "access": [access]}
        self.reply(
            200, json.dumps({"access_token" if body else "token": self.sign(claims)}).encode()
        )

    do_POST = do_GET

    def sign(self, claims):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        certificate = ssl.PEM_cert_to_DER_cert((self.server.root / "token.pem").read_text())
        header = {"typ": "JWT", "alg": "RS256", "x5c": [base64.b64encode(certificate).decode()]}
        text = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
        key = serialization.load_pem_private_key(
            (self.server.root / "token.key").read_bytes(), None
        )
        return (text + b"." + encode(key.sign(text, padding.PKCS1v15(), hashes.SHA256()))).decode()


@contextmanager
def serving_with_tokens(folder):
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=tests -out token.pem -keyout token.key"
    )
    subprocess.run(request.split(), cwd=folder, check=True)
    with serving(folder, handler=TokenService) as service:
        token = {"realm": service.url, "service": "tests", "issuer": "tests"}
        token["rootcertbundle"] = str(folder / "token.pem")
        with serving_oci(folder / "registry", {"token": token}) as host:
            yield host, service


@pytest.mark.slow
@pytest.mark.parametrize("login", [{"auth": PAIR}, {"identitytoken": SECRET}])
def test_a_token_service(docker, key, tmp_path, login):
    with serving_with_tokens(tmp_path) as (host, service):
        url = f"oci://{host}/team/kernels"
        build = ("build", write_module(tmp_path / "m"), "--publish", url, "--key", key)
        docker(auths={host: login})
        kernelpkg(*build)
        assert len(service.requests) == 1
        docker()
        kernelpkg("download-kernels", "data==1.0", "--registry", url)
        assert "HTTP 401 UNAUTHORIZED" in kernelpkg(*build, code=1).stderr
