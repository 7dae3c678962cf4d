import pytest
from differential import compare


@pytest.mark.slow
def test_composed_programs_give_what_jit_gives(tmp_path):
    wrong, routes = compare(tmp_path, 12, "in the suite")
    assert wrong == []
    assert routes["cached"] and routes["worker"] and routes["auto"]
