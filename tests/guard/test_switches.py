from types import SimpleNamespace

import pytest

from vllm.longtail.common.switches import NAMES, is_on


def config(additional):
    return SimpleNamespace(additional_config=additional)


@pytest.mark.parametrize("additional", [{}, {"other": 1}, {"longtail": {}}, object()])
def test_every_guard_is_on_by_default(additional):
    assert all(is_on(config(additional), name) for name in NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_a_switch_turns_off_its_own_guard_alone(name):
    switched = config({"longtail": {name: False}})
    assert [other for other in NAMES if not is_on(switched, other)] == [name]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"check_weight": False}, "no switch 'check_weight'.*check_weights"),
        ({"check_logits": "false"}, "check_logits.*true or false"),
        ({"check_logits": 0}, "true or false"),
        (False, "must be an object"),
    ],
)
def test_a_mistake_is_refused(section, message):
    with pytest.raises(ValueError, match=message):
        is_on(config({"longtail": section}), "check_weights")
