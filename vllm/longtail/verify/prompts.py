"""What both sides are asked."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

NEW_TOKENS = 16
TOP_TOKENS = 5
PASSAGE_TOKENS = 256
# Its end depends on its start, so that a fault in the positions shows.
PASSAGE = (
    "Marta Quill kept the ferry at Harrow Bend for thirty-one years. She wrote every "
    "crossing in a green notebook: the hour, the height of the river, and the number "
    "of passengers. In the spring of 1954 the water rose by 287 centimetres in one "
    "night, and the old rope broke. Her brother Anselm, who repaired clocks in the "
    "town, walked down with a lantern and a coil of steel wire. They worked until "
    "morning, and the first passenger was a doctor on her way to a farm.\n\n"
    "def crossings(notebook):\n"
    "    return sum(page.count for page in notebook)\n\n"
    "Years later a student asked who had kept the ferry at Harrow Bend. The answer was "
    "Marta Quill, and her brother Anselm had repaired clocks. The green notebook says "
    "that in the spring of 1954 the water rose by 287 centimetres, and that the first"
)


@dataclass(frozen=True)
class Chat:
    name: str
    # The user's and the assistant's, by turns.
    turns: tuple[str, ...]
    # A PNG file, shown before the first turn.
    image: bytes | None = None
    # The whole prompt, for a model with no chat template.
    bare_text: str | None = None

    def messages(self, image_part: dict[str, Any] | None = None) -> list[Any]:
        """With content as plain text, but for the turn that has the image."""
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[index % 2], "content": text}
            for index, text in enumerate(self.turns)
        ]
        if self.image:
            text_part = {"type": "text", "text": self.turns[0]}
            messages[0]["content"] = [image_part, text_part]
        return messages


def chats(own_prompts: Sequence[str] = (), image: bytes | None = None) -> list[Chat]:
    turns = ("Name a large river.", "The Nile.", "Where does it end? Explain why.")
    return [
        Chat("chat", turns),
        *(Chat(f"prompt {n}", (text,)) for n, text in enumerate(own_prompts, 1)),
        Chat("image", ("Describe this picture.",), image or as_png(_picture())),
    ]


def as_png(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG")
    return file.getvalue()


def _picture() -> Image.Image:
    """Wide, so that it is cut into tiles. Symmetry or plain areas would hide faults."""
    image = Image.new("RGB", (640, 320), "skyblue")
    draw = ImageDraw.Draw(image)
    for x in range(0, 800, 11):
        draw.line((x, 0, x - 160, 320), "steelblue", 3)
    draw.rectangle((0, 240, 640, 320), "forestgreen")
    draw.ellipse((520, 20, 610, 110), "gold")
    draw.rectangle((70, 140, 230, 270), "firebrick")
    draw.polygon([(50, 140), (150, 60), (250, 140)], "dimgray")
    draw.rectangle((130, 200, 170, 270), "white")
    draw.text((290, 140), "OPEN 24", "black", font_size=56)
    return image
