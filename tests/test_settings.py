"""The `COMPILEFARM_` variables."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandbox import PYTEST

from compilefarm._settings import Settings, settings

BAD = {"WORKERS": "two", "RETRACE": "never", "CACHE_SIZE": "big", "TRUST_CACHE": "2", "TRUST": "a.b", "CPU": "z80"}


def test_names_and_choices_take_any_case(monkeypatch):
    monkeypatch.setenv("compilefarm_retrace", " Always ")
    monkeypatch.setenv("COMPILEFARM_COMPILE", "HERE")
    monkeypatch.setenv("COMPILEFARM_TRUST_CACHE", "True")
    assert (settings().retrace, settings().compile, settings().trust_cache) == ("always", "here", True)


def test_a_relative_path_stays_where_it_was_first_seen(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COMPILEFARM_CACHE", "a cache of one test's")
    assert settings().cache == str(tmp_path / "a cache of one test's")
    monkeypatch.chdir("..")
    monkeypatch.setenv("ANOTHER", "variable")
    assert settings().cache == str(tmp_path / "a cache of one test's")


@given(st.sampled_from(Settings._fields), st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_any_text_is_a_value_or_an_error_that_names_its_variable(field, text):
    name = f"COMPILEFARM_{field.upper()}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, text)
        try:
            value = getattr(settings(), field)
        except ValueError as error:
            assert str(error).startswith(f"{name}: ")
        else:
            assert os.environ[name].strip() or value == Settings._field_defaults[field]


@pytest.mark.parametrize("name", BAD)
def test_a_bad_one_stops_a_run_before_it_starts(box, name):
    box.write("main.py", "print('started')")
    run = box.run(python=("-m", "compilefarm", "run", "main.py"), status=2, **{f"COMPILEFARM_{name}": BAD[name]})
    assert f"COMPILEFARM_{name}: " in run.stderr and not run.stdout


def test_a_bad_one_stops_a_suite_and_enable(box):
    box.write("test_it.py", "def test_it(): pass")
    assert "COMPILEFARM_WORKERS" in box.run("--compilefarm", python=PYTEST, status=4, COMPILEFARM_WORKERS="two").stderr
    box.run(python=PYTEST, COMPILEFARM_WORKERS="two")
    box.script("with raises(ValueError, match='COMPILEFARM_WORKERS'): cf.enable()").run(COMPILEFARM_WORKERS="two")
