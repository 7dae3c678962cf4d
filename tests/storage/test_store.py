"""The store on its own. None of this needs JAX."""

import errno
import os
import random
import signal
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox import finished

from compilefarm import _unmocked
from compilefarm._sizes import format_size, parse_size
from compilefarm._storage import eviction
from compilefarm._storage.entry import Damaged, Entry
from compilefarm._storage.store import Store, resolve_folder

headers = st.dictionaries(st.text(), st.none() | st.integers() | st.text() | st.lists(st.text()), max_size=4)


def key(number):
    return f"{random.Random(number).getrandbits(128):032x}"


def put(store, number, size=100):
    store.write("programs", key(number), Entry.of({"number": number}, random.Random(number).randbytes(size)))


def holds(store, number):
    return store.read("programs", key(number)) is not None


def path_of(store, number):
    return os.path.join(store.root, "programs", key(number)[:2], key(number))


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path / "new" / "cache"))


@given(headers, st.binary())
def test_an_entry_reads_back(header, body):
    entry = Entry.decode(Entry.of(header, body).encode())
    assert (entry.header, entry.body()) == (header, body)


@given(headers, st.binary(), st.data())
def test_any_flipped_bit_cut_or_addition_is_damage(header, body, data):
    whole = Entry.of(header, body).encode()
    at, bit = data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(0, 7))
    for damaged in whole[:at], whole + b"\0", whole[:at] + bytes([whole[at] ^ 1 << bit]) + whole[at + 1 :]:
        with pytest.raises(Damaged):
            Entry.decode(damaged)


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 5 * 10**8), ("2GiB", 2 << 30), (" 1.5 gb ", 15 * 10**8), ("10k", 10_000), ("0", 0), ("77B", 77)],
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


@given(st.text() | st.from_regex(r"[-\d.]{0,30} ?[kMGTiBe]{0,3}", fullmatch=True))
def test_a_size_is_read_or_clearly_refused(text):
    try:
        assert parse_size(text, "size") >= 0
    except ValueError as error:
        assert str(error).startswith("size: ")


@given(st.integers(0, 10**14))
def test_a_formatted_size_reads_back(size):
    assert parse_size(format_size(size), "size") == pytest.approx(size, rel=0.006)


def test_the_default_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("COMPILEFARM_CACHE", "~/mine")
    assert (resolve_folder(None), resolve_folder(False)) == (str(tmp_path / "mine"), None)
    monkeypatch.setenv("COMPILEFARM_CACHE", "")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert resolve_folder(None).startswith(str(tmp_path))


def test_new_folders_and_files_are_private_whatever_the_umask(store, tmp_path):
    previous = os.umask(0)
    try:
        put(store, 1)
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_an_entry_under_another_name_is_a_miss_and_so_is_a_pipe(store):
    put(store, 1), put(store, 2)
    os.replace(path_of(store, 1), path_of(store, 2))
    os.mkfifo(path_of(store, 1))
    assert not holds(store, 1) and not holds(store, 2)


@pytest.mark.parametrize("what", ["folder", "shard", "file"])
@pytest.mark.parametrize("how", [0o020, 0o002, "owner"])
def test_what_others_could_have_written_is_left_alone(store, monkeypatch, what, how):
    put(store, 1)
    path = {"folder": store.folder, "shard": os.path.dirname(path_of(store, 1)), "file": path_of(store, 1)}[what]
    if how != "owner":
        os.chmod(path, os.stat(path).st_mode | how)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(_unmocked.os, "geteuid", lambda: 12345)
    wary = Store(store.folder)
    assert not holds(wary, 1) and "COMPILEFARM_TRUST_CACHE=1" in next(iter(wary.complaints))
    put(wary, 2)
    monkeypatch.setenv("COMPILEFARM_TRUST_CACHE", "1")
    assert holds(Store(store.folder), 1) and not holds(Store(store.folder), 2)


def test_a_full_disk_is_a_complaint_and_leaves_nothing_behind(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(_unmocked.os, "replace", full)
    put(store, 1), put(store, 2)
    (complaint,) = store.complaints
    assert store.folder in complaint and "No space left" in complaint
    assert list(eviction.files(store.root)) == []


def test_the_least_recently_used_go_first_and_strangers_stay(store):
    for number in range(10):
        put(store, number, 1000)
        os.utime(path_of(store, number), (number, number))
    stranger, abandoned, unfinished = (
        path_of(store, 1) + end for end in (".txt", f".{'0' * 16}.tmp", f".{'1' * 16}.tmp")
    )
    for path in stranger, abandoned, unfinished:
        open(path, "w").close()
    os.utime(stranger, (0, 0)), os.utime(abandoned, (0, 0))
    store.touch("programs", key(0))
    store.cap = 4000
    store.trim()
    assert [number for number in range(10) if holds(store, number)] == [0, 8, 9]
    assert [os.path.exists(path) for path in (stranger, abandoned, unfinished)] == [True, False, True]


@pytest.mark.parametrize("ledger", [None, b"", b"12 counted\n\xff"])
def test_the_cache_is_listed_only_when_it_may_be_too_large(store, monkeypatch, ledger):
    put(store, 0)
    store.trim()
    if ledger is not None:
        with open(os.path.join(store.root, "usage"), "wb") as file:
            file.write(ledger)
    listings, files = [], eviction.files
    monkeypatch.setattr(eviction, "files", lambda root: listings.append(root) or files(root))
    for number in range(1, 20):
        put(store, number)
        store.trim()
    assert len(listings) == (ledger is not None)


def test_a_lock_excludes_threads_and_leaves_no_file(store):
    count = [0]

    def work():
        for _ in range(200):
            with store.lock("k", wait=True):
                seen = count[0]
                os.sched_yield()
                count[0] = seen + 1

    threads = [threading.Thread(target=work) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert count == [800]
    assert os.listdir(os.path.join(store.root, "locks")) == []


def test_a_killed_holder_blocks_nobody_though_its_fork_lives(box):
    program = """
import os, sys
from compilefarm import _unmocked
from compilefarm._storage.store import Store
with Store(os.environ["COMPILEFARM_CACHE"]).lock("k", wait=True):
    if not os.fork():
        print("held", flush=True)
    sys.stdin.read()
    os._exit(0)
"""
    holder, store = box.start(python=["-c", program]), Store(str(box.cache))
    assert holder.stdout.readline() == "held\n"
    with store.lock("k", wait=False) as taken:
        assert not taken
    holder.kill()
    holder.wait()
    with store.lock("k", wait=False) as taken:
        assert taken
    finished(holder, -signal.SIGKILL)
