"""A team's cache, against moto's S3 server and servers that misbehave. All listen on 127.0.0.1."""

import contextlib
import functools
import http.server
import itertools
import os
import signal
import socket
import threading
import urllib.request
import warnings

import jax.numpy as jnp
import pytest
from checks import routes, x
from hypothesis import given
from hypothesis import strategies as st
from moto.server import ThreadedMotoServer
from sandbox import finished

import compilefarm as cf
from compilefarm._guards.guard import Page
from compilefarm._guards.outlines import Outliner
from compilefarm._guards.state_graph import StateGraph
from compilefarm._storage import bucket, remote, signing
from compilefarm._storage.entry import Damaged, Entry
from compilefarm._storage.store import Store

CLI = ("-m", "compilefarm", "cache")
_serial = itertools.count()


def credentials(port):
    """With these set, the client looks for no others."""
    keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_REGION": "us-east-1"}
    return keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}


@pytest.fixture(scope="module")
def s3_port():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3(s3_port):
    name = f"team{next(_serial)}"
    request = urllib.request.Request(f"http://127.0.0.1:{s3_port}/{name}", method="PUT")
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()
    return credentials(s3_port) | {"COMPILEFARM_REMOTE": f"s3://{name}/cache"}


@contextlib.contextmanager
def serving(handler):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_port
        server.shutdown()


JOBS = """
    def secretive(a): return a * float(os.environ["TOKEN"])
    def plain(a): return jnp.linalg.solve(jnp.diag(a), a) + 1
    functions = cf.compile_all([plain, secretive], (x,))
    assert [function(x)[0] for function in functions] == [2, 12345678]
    print(*(route for function in functions for route in routes(function)), "obstore" in sys.modules)
"""


def test_ci_signs_and_a_laptop_hits(box, s3):
    public = box.script(JOBS).run("keygen", "ci.key", python=CLI).stdout.strip()
    assert (box.home / "ci.key").stat().st_mode & 0o777 == 0o600
    assert "File exists" in box.run("keygen", "ci.key", python=CLI, status=2).stderr
    ci = s3 | {"COMPILEFARM_SIGNING_KEY": "ci.key", "TOKEN": "12345678"}
    racers = [box.start(COMPILEFARM_CACHE=f"ci{number}", **ci) for number in range(2)]
    assert [finished(racer).stderr for racer in racers] == ["", ""]
    laptop = s3 | {"COMPILEFARM_TRUSTED_KEYS": f" {public},", "TOKEN": "12345678"}
    assert [box.run(**laptop).stdout for _ in range(2)] == ["cached worker True\n", "cached cached False\n"]
    info = box.run("info", python=CLI, **laptop).stdout
    assert f"remote    {s3['COMPILEFARM_REMOTE']} (only read)" in info and f"trusted   {public}" in info


def test_push_and_an_unmodified_program(box, s3):
    public = signing.generate(str(box.home / "ci.key"))
    box.write("main.py", "import jax\nprint(jax.jit(lambda a: a * 2)(1))")
    run = ("-m", "compilefarm", "run", "--retrace", "auto", "main.py")
    box.run(python=run)
    assert (
        "Set COMPILEFARM_SIGNING_KEY"
        in box.run("push", python=CLI, status=2, COMPILEFARM_TRUSTED_KEYS=public, **s3).stderr
    )
    assert "Uploaded 3 objects" in box.run("push", python=CLI, COMPILEFARM_SIGNING_KEY="ci.key", **s3).stdout
    laptop = box.run(python=run, COMPILEFARM_CACHE="laptop", COMPILEFARM_TRUSTED_KEYS=public, **s3)
    assert laptop.stdout == "2\n" and "0 compiles in 0.0 s, 1 trace skipped" in laptop.stderr


class Team:
    """Machines in this process, each with an empty cache, around a folder that a signer has filled."""

    def __init__(self, farm, root, patch):
        self.farm, self.root, self.patch, self.folder = farm, root, patch, root / "remote"
        self.public = signing.generate(str(root / "ci.key"))
        assert self.machine(COMPILEFARM_SIGNING_KEY=str(root / "ci.key"), COMPILEFARM_TRUSTED_KEYS="") == (
            ["worker"] * 2,
            [],
        )

    def machine(self, functions=(jnp.sin, jnp.cos), **variables):
        """Its routes and its warnings."""
        defaults = {"COMPILEFARM_REMOTE": self.folder.as_uri(), "COMPILEFARM_TRUSTED_KEYS": self.public}
        remote._remote.cache_clear()
        with self.patch.context() as patch, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", ResourceWarning)  # Earlier tests' servers are collected at any time.
            for name, value in (defaults | variables).items():
                patch.setenv(name, value)
            patch.setattr(self.farm, "_cache", str(self.root / f"machine{next(_serial)}"))
            made = self.farm.compile_all(list(functions), (x,))
            for upload in list(remote.current()._uploads.values()):
                upload.result()
        assert [function(x)[0] for function in made] == [function(x)[0] for function in functions]
        return [route for function in made for route in routes(function)], [str(each.message) for each in caught]


@pytest.fixture
def team(farm, tmp_path, monkeypatch):
    return Team(farm, tmp_path, monkeypatch)


def renamed(paths):
    contents = [path.read_bytes() for path in paths]
    for path, data in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(data)


DAMAGE = {
    "not signed": lambda paths: [path.write_bytes(path.read_bytes()[111:]) for path in paths],
    "altered": lambda paths: [path.write_bytes(path.read_bytes().replace(b'"name"', b'"nome"')) for path in paths],
    "renamed": renamed,
    "cut short": lambda paths: [os.truncate(path, path.stat().st_size - 1) for path in paths],
    "larger than the limit": lambda paths: [os.truncate(path, 1 << 36) for path in paths],
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_object_is_a_miss_with_one_warning(team, words):
    DAMAGE[words](list(team.folder.glob("v1/programs/*")))
    taken, said = team.machine()
    assert taken == ["worker"] * 2 and [words in warning for warning in said] == [True], said


def test_what_is_trusted_and_what_is_shared(team, tmp_path):
    assert team.machine() == (["cached"] * 2, [])
    assert team.machine([lambda a: jnp.sin(a)]) == (["retraced"], [])
    taken, (warning,) = team.machine(COMPILEFARM_TRUSTED_KEYS=signing.generate(str(tmp_path / "other.key")))
    assert taken == ["worker"] * 2 and f"signed by {team.public}, which is not in" in warning
    assert {path.name for path in team.folder.glob("v1/*")} == {"functions", "programs", "state"}
    with serving(functools.partial(http.server.SimpleHTTPRequestHandler, directory=team.folder)) as port:
        assert team.machine(COMPILEFARM_REMOTE=f"http://127.0.0.1:{port}", NO_PROXY="127.0.0.1") == (["cached"] * 2, [])


def test_a_server_that_gives_no_length_is_read(team):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            if name != "Content-Length":
                super().send_header(name, value)

    with serving(functools.partial(Handler, directory=team.folder)) as port:
        assert team.machine(COMPILEFARM_REMOTE=f"http://127.0.0.1:{port}", NO_PROXY="127.0.0.1") == (["cached"] * 2, [])


def test_credentials_come_from_a_profile(s3, tmp_path, monkeypatch):
    (tmp_path / "keys").write_text("[team]\naws_access_key_id = testing\naws_secret_access_key = testing")
    profile = {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "keys"), "AWS_PROFILE": "team"}
    nowhere = {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": s3["AWS_ENDPOINT_URL"]}
    for name, value in (s3 | profile | nowhere).items():
        monkeypatch.delenv(name, raising=False) if "KEY" in name else monkeypatch.setenv(name, value)
    found = bucket.Bucket(s3["COMPILEFARM_REMOTE"], True)
    assert found._credentials["credential_provider"]()["access_key_id"] == "testing"
    found.put("name", b"content")
    assert found.get("name") == b"content" and "~/.aws" in found.credentials_from


def test_a_function_is_traced_while_the_remote_is_asked_for_its_key(box):
    """The server answers no request until it has had one for the program."""
    traced = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            traced.set() if "programs" in self.path else waits.append(traced.wait(60))
            self.send_error(404)

    waits, public = [], signing.generate(str(box.home / "ci.key"))
    box.script("from compilefarm._storage import bucket\nbucket.SILENCE = 90\njax.jit(lambda a: a * 2)(x)")
    with serving(Handler) as port:
        remote = {"COMPILEFARM_REMOTE": f"http://127.0.0.1:{port}", "COMPILEFARM_TRUSTED_KEYS": public}
        box.run(python=("-m", "compilefarm", "run", "--retrace", "auto", "main.py"), NO_PROXY="127.0.0.1", **remote)
    assert waits == [True]


def trickle(handler, over):
    """Answer a request at twenty bytes a second."""
    handler.send_response(200)
    for name, value in ("Content-Length", "100000"), ("ETag", "1"), ("Last-Modified", handler.date_time_string()):
        handler.send_header(name, value)
    handler.end_headers()
    with contextlib.suppress(OSError):
        while not over.wait(0.05):
            handler.wfile.write(b"x")


@pytest.mark.parametrize(
    ("work", "stalls", "status"),
    [
        ("cf.compile_all(f, (x,))", "GET", -signal.SIGINT),
        ("cf.enable(retrace='always'), jax.jit(f)(x)", "GET", -signal.SIGINT),
        ("cf.compile_all(f, (x,))", "PUT", 0),
        ("cf.compile_all(f, (x,)), os.write(1, b'!'), sys.exit(main(['cache', 'push']))", "PUT", 130),
    ],
)
def test_ctrl_c_ends_a_process_whose_transfer_has_stalled(box, work, stalls, status):
    """Another thread receives the signal, so nothing wakes the waiting one."""
    stalled, over = threading.Event(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            (stalled.set(), over.wait()) if self.command == stalls else self.send_error(404)

        do_PUT = do_GET

    signing.generate(str(box.home / "ci.key"))
    box.script(f"""
        import signal, threading
        from compilefarm._cli import main
        from compilefarm._storage import bucket
        def interrupt(): os.read(0, 1), time.sleep(1), signal.raise_signal(signal.SIGINT)
        threading.Thread(target=interrupt, daemon=True).start()
        bucket.SILENCE, f = 600, lambda a: a + 1
        {work}
    """)
    with serving(Handler) as port:
        process = box.start(COMPILEFARM_REMOTE="s3://team", COMPILEFARM_SIGNING_KEY="ci.key", **credentials(port))
        assert stalled.wait(90) and (status or "uploading" in process.stderr.readline())
        assert status != 130 or process.stdout.read(1) == "!"
        finished(process, status, input="!")
        over.set()


@pytest.mark.parametrize("answer", ["down", "hangs", "trickles", 403, 500])
def test_a_server_in_trouble_costs_one_warning(team, monkeypatch, answer):
    asked, over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if answer == "trickles":
                return trickle(self, over)
            over.wait() if answer == "hangs" else self.send_error(answer)

    monkeypatch.setattr(bucket, "SILENCE", 0.3)
    with serving(Handler) as port, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        variables = credentials(closed.getsockname()[1] if answer == "down" else port)
        taken, (warning,) = team.machine(COMPILEFARM_REMOTE="s3://team", **variables)
        over.set()
    assert taken == ["worker"] * 2 and "the remote s3://team" in warning
    assert ("slower than compiling" in warning) == (answer == "trickles")
    assert answer == "trickles" or "looked for in AWS_ variables" in warning
    assert answer == 403 or not any("programs" in path for path in asked)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"COMPILEFARM_REMOTE": "ftp://me:hunter2@127.0.0.1/x"}, "Start it with s3://"),
        ({"COMPILEFARM_TRUSTED_KEYS": "hunter2"}, "item 1 is not a public key"),
        ({"COMPILEFARM_SIGNING_KEY": "compilefarm-secret-hunter2"}, "give the file's path"),
        ({"COMPILEFARM_SIGNING_KEY": __file__}, "is not a secret key"),
        ({}, "no key is trusted"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is(tmp_path, monkeypatch, variables, words):
    for name, value in ({"COMPILEFARM_REMOTE": tmp_path.as_uri()} | variables).items():
        monkeypatch.setenv(name, value)
    if "ftp" in os.environ["COMPILEFARM_REMOTE"]:
        monkeypatch.setenv("COMPILEFARM_TRUSTED_KEYS", signing.generate(str(tmp_path / "key")))
    with pytest.warns(UserWarning, match=words) as caught:
        assert routes(cf.compile_all(jnp.tan, (x,), workers=0, cache=tmp_path / "cache")) == ["local"]
    assert len(caught) == 1 and "hunter2" not in str(caught[0].message)


def test_a_page_that_holds_a_variables_digest_stays_here(tmp_path, monkeypatch):
    store = Store(str(tmp_path))
    monkeypatch.setenv("TOKEN", "a long secret")
    for name, kept in ("0" * 32, "a long secret"), ("1" * 32, "anything else"):
        reading = StateGraph("library", Outliner()).read({"token": kept})
        guard = "state", "library::SETTINGS", str(reading)
        store.write("state", name, Entry.of({}, Page([guard], [], reading.has_a_secret).encode()))
        assert remote.may_leave(Entry({"guards": [], "pages": [name]}, b""), store) == (kept == "anything else")


@given(st.lists(st.binary(max_size=40), max_size=3), st.data())
def test_any_changed_byte_breaks_the_seal(bodies, data):
    secret, entries = signing.Secret.from_private_bytes(bytes(32)), [Entry.of({"name": "é"}, body) for body in bodies]
    sealed, trusted = bytearray(signing.seal("a", entries, secret)), [signing.public_name(secret)]
    assert signing.unseal("a", bytes(sealed), trusted) == entries
    sealed[data.draw(st.integers(0, len(sealed) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(Damaged):
        signing.unseal("a", bytes(sealed), trusted)
