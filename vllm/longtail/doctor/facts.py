"""What is known of a machine and its installation. None means "not known"."""

from dataclasses import dataclass, field

from vllm.longtail.hardware.table import Target

# The architecture of a card whose driver is too old to name it.
UNKNOWN_CHIP = "unknown"


@dataclass(frozen=True)
class Wheel:
    version: str
    target: Target | None
    torch_requirements: tuple[str, ...]  # of torch, and what is built with it
    # Each of our libraries that holds GPU code, with the architectures of that code.
    libraries: dict[str, tuple[str, ...]]
    # A HIP wheel does not require it where that would replace the vendor's Triton.
    has_xgrammar: bool = True


@dataclass(frozen=True)
class Card:
    index: int  # in bus order, as the vendor's own tool lists it
    name: str
    architecture: str  # such as sm70
    memory_bytes: int | None
    uuid: str | None
    wave_size: int | None = None
    numa_node: int | None = None


@dataclass(frozen=True)
class Driver:
    version: str | None = None
    cuda: str | None = None  # the newest CUDA that it runs
    error: str | None = None  # why it does not answer, or not for every card
    cards: tuple[Card, ...] = ()
    vendor: str = "NVIDIA"
    denied: str | None = None  # a device file that this user may not open


@dataclass(frozen=True)
class Selection:
    """Which of the cards the environment lets this process use."""

    variable: str
    value: str | None
    visible: tuple[int, ...]
    # Whether the runtime is sure to number the cards as the driver does.
    in_bus_order: bool


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None
    architectures: tuple[str, ...]  # sm70 for machine code, compute70 for PTX
    # The versions of torchvision and torchaudio, unless they are known to import.
    companions: dict[str, str]
    numpy: str
    hip: str | None = None
    # The full versions of torch and Triton, in which a vendor names its toolkit.
    builds: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Host:
    python: str
    python_version: str
    in_container: bool
    cuda_compatibility: bool  # workers will load a newer driver library than ours
    compiler_variable: str | None
    c_compiler: str | None
    python_headers: str | None
    free_shared_memory_bytes: int | None
    hip_toolkit: str | None = None  # such as "DTK 26.10"


@dataclass(frozen=True)
class Facts:
    wheel: Wheel
    torch: Torch
    driver: Driver
    selection: Selection
    host: Host
    # Other packages that hold GPU code, with the architectures of that code.
    packages: dict[str, tuple[str, ...]]
    # The vendors' optional packages that are installed, with their versions.
    add_ons: dict[str, str] = field(default_factory=dict)

    @property
    def visible_cards(self) -> list[Card]:
        by_index = {card.index: card for card in self.driver.cards}
        return [by_index[index] for index in self.selection.visible]

    @property
    def served_cards(self) -> list[Card]:
        """The visible cards that the wheel is for."""
        return [card for card in self.visible_cards if self.served(card)]

    def served(self, card: Card) -> bool:
        target = self.wheel.target
        if target and card.architecture == UNKNOWN_CHIP:
            return target.toolkit.is_hip
        return bool(target and card.architecture in target.architectures)
