"""Hold a row of docs/models.md to what the architecture does on a mocked card."""

from tools.rehearsal.sweep import outcomes, page


def listed(card):
    return page.outcomes(page.PATH.read_text(), card)


def assert_as_listed(machine, card, architecture):
    outcome = outcomes.judge(outcomes.rehearse(machine, architecture))
    command = f"python -m tools.rehearsal.sweep --card {card} {architecture}"
    assert outcome == listed(card)[architecture], f"if this is meant, run `{command}`"
