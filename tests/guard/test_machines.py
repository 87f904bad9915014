"""Workers on several machines must have one release and one model."""

import random

import pytest

from vllm.longtail.guard.machines import Machine, require_alike, sample


def test_a_file_that_two_machines_have_must_be_the_same():
    first = Machine("10.0.0.1", "0.36", {"a": "1"})
    second = Machine("10.0.0.2", "0.36", {"a": "1", "b": "2"})
    require_alike([first, second])
    with pytest.raises(ValueError, match=r"b differs between 10.0.0.2 and 10.0.0.3"):
        require_alike([first, second, Machine("10.0.0.3", "0.36", {"b": "3"})])
    with pytest.raises(ValueError, match=r"10.0.0.3 has 0.35. Install one wheel"):
        require_alike([first, Machine("10.0.0.3", "0.35", {})])


def test_a_sample_notices_one_trained_layer(tmp_path):
    data = bytearray(random.Random(0).randbytes(2**22))
    (file := tmp_path / "weights").write_bytes(data)
    before = sample(file)
    layer = len(data) // 32
    data[20 * layer + 1 : 21 * layer + 1] = bytes(layer)
    file.write_bytes(data)
    assert sample(file) != before
