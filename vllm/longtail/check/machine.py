"""The machine that a check answers for."""

from dataclasses import dataclass

from vllm import envs
from vllm.longtail.doctor.gather import gather, read_driver
from vllm.longtail.hardware.table import CARDS, CHIPS, Card, Target, installed_target

from . import absent_card

# The driver counts what it keeps for itself.
_USABLE_SHARE = 0.985
_ANY = "a100-80gb"


class NoCardError(Exception):
    pass


@dataclass(frozen=True)
class Machine:
    card: Card | None  # None for the CPU
    # How many there are, unless the card was named.
    count: int | None = None
    # The installed wheel, if it is not the one for the card.
    other_wheel: Target | None = None

    @property
    def title(self) -> str:
        return self.card.title if self.card else "CPU"

    @property
    def may_lack_packages(self) -> bool:
        """Our own wheels need no package that the others lack. Upstream's does."""
        return bool(
            self.other_wheel and self.card and not self.card.chip.toolkit.is_compiled
        )


def prepare(card_name: str | None) -> Machine:
    """Make this process's engine that of the named card, or else of this machine.

    A card that is present is stood in for too, as it may be busy.
    """
    wheel = installed_target()
    card, count = (CARDS[card_name], None) if card_name else _own_card(wheel)
    if card is None:
        return Machine(None)
    absent_card.assume(card)
    is_own = wheel is not None and card.chip in wheel.chips
    return Machine(card, count, None if is_own else wheel)


def prepare_any(card_name: str | None) -> Machine:
    """As `prepare`, but a machine with no card will do."""
    try:
        return prepare(card_name)
    except NoCardError:
        wheel = installed_target()
        own = (
            name for name, card in CARDS.items() if wheel and card.chip in wheel.chips
        )
        return prepare(max(own, key=lambda name: CARDS[name].memory_gib, default=_ANY))


def _own_card(wheel: Target | None) -> tuple[Card | None, int | None]:
    """The smallest of the visible cards that the wheel is for, and their number."""
    if envs.VLLM_TARGET_DEVICE == "cpu" or (wheel and not wheel.chips):
        return None, None
    found = [
        Card(
            title=each.name,
            chip=CHIPS.get(each.architecture) or wheel.chips[0],
            memory_gib=each.memory_bytes / 2**30 * _USABLE_SHARE,
        )
        for each in gather(read_driver(), packages={}).served_cards
        if wheel and each.memory_bytes
    ]
    if not found:
        raise NoCardError(
            "this machine shows no card that the installed wheel is for. Name one, as "
            "in --card v100-32gb, or see `vllm doctor`"
        )
    return min(found, key=lambda card: card.memory_gib), len(found)
