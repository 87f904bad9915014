"""The processor of a multimodal architecture, and a prompt with an image or a sound."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy
import transformers
from PIL import Image

from tools.rehearsal.tokenizer import make_tokenizer

SAMPLING_RATE = 16000
_ENTRIES = tomllib.loads(Path(__file__).with_name("media.toml").read_text())
_MARKER = re.compile(r"<[^<>]+>")
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'MARKER' }}{% endfor %}{% endfor %}"
)


@dataclass(frozen=True)
class Media:
    """An entry of media.toml, which explains the fields."""

    marker: str
    processor: Mapping[str, Any]
    modality: str = "image"
    tokens: Mapping[str, str] = field(default_factory=dict)
    other_tokens: str = ""
    has_template: bool = False
    hiss: float = 0.0
    other_tokenizer: str = ""
    published: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, model_type: str) -> Self | None:
        return cls(**_entry(model_type)) if model_type in _ENTRIES else None

    def make_processor(self) -> Any:
        tokens = [*self.tokens.values(), *self.other_tokens.split()]
        markers = [*_MARKER.findall(self.marker), *tokens]
        tokenizer = make_tokenizer(markers, **self.tokens)
        template = _TEMPLATE.replace("MARKER", self.marker)
        others = {"chat_template": template} if self.has_template else {}
        if self.other_tokenizer:
            others[self.other_tokenizer] = make_tokenizer()
        return _make(self.processor, tokenizer=tokenizer, **others)

    def add_published(self, folder: Path) -> None:
        if self.published:
            path = folder / "processor_config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | self.published))

    def sample(self, seed: int) -> Any:
        random = numpy.random.default_rng(seed)
        if self.modality == "audio":
            times = numpy.arange(SAMPLING_RATE) / SAMPLING_RATE
            pitches = random.uniform(100, 4000, 10).repeat(SAMPLING_RATE // 10)
            hiss = random.normal(0, self.hiss, SAMPLING_RATE)
            return (numpy.sin(2 * numpy.pi * pitches * times) + hiss).astype("float32")
        noise = random.integers(256, size=(6, 8, 3), dtype="uint8")
        image = Image.fromarray(noise).resize((128, 96))
        return (
            numpy.stack(2 * [numpy.asarray(image)])
            if self.modality == "video"
            else image
        )


def _entry(model_type: str) -> dict[str, Any]:
    own = dict(_ENTRIES[model_type])
    base = _entry(own.pop("like")) if "like" in own else {}
    processor = base.get("processor", {}) | own.get("processor", {})
    return base | own | {"processor": processor}


def _make(settings: Mapping[str, Any], **others: Any) -> Any:
    arguments = {
        name: _make(value) if isinstance(value, dict) and "class" in value else value
        for name, value in settings.items()
    }
    return getattr(transformers, arguments.pop("class"))(**arguments, **others)
