"""A model with damaged tokenizer files answers as the sound one does."""

import base64
import io

import pytest
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from tests.support.servers import SMALL_CHAT_MODEL, serve
from tests.tokenizer.checkpoints import (
    PIPELINE,
    VISION_MODEL,
    contents,
    damage,
    published,
)

# The class that these models name splits the spaces before the digits wrongly.
QUESTION = "Items:   3\n\n4. What do you see?"


def picture():
    image = Image.new("RGB", (128, 128), "white")
    ImageDraw.Draw(image).ellipse((16, 16, 112, 112), fill="red")
    image.save(data := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def ask(model, content, *arguments):
    with serve(
        str(model), "--enforce-eager", "--max-model-len", "256", *arguments
    ) as server:
        reply = server.client.chat.completions.create(
            model=server.model,
            messages=[{"role": "user", "content": content}],
            max_tokens=12,
            temperature=0,
            extra_body={"return_token_ids": True},
        )
        return reply.prompt_token_ids, reply.choices[0].message.content, server.log


def assert_served_alike(name, folder, content, *arguments):
    reference = Tokenizer.from_file(
        str(published(name, folder, weights=True) / PIPELINE)
    )
    damage(folder)
    before = contents(folder)
    sound_ids, sound_text, _ = ask(name, content, *arguments)
    ids, text, log = ask(folder, content, *arguments)

    assert (ids, text) == (sound_ids, sound_text)
    prompt = reference.decode(ids, skip_special_tokens=False)
    assert QUESTION in prompt
    assert ids == reference.encode(prompt).ids
    assert f"Repaired the tokenizer of {folder}" in log
    assert contents(folder) == before
    return text


@pytest.mark.engine
def test_text_model(tmp_path):
    assert assert_served_alike(SMALL_CHAT_MODEL, tmp_path, QUESTION).strip()


@pytest.mark.exhaustive
def test_vision_model(tmp_path):
    content = [picture(), {"type": "text", "text": QUESTION}]
    one_tile = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
    limits = ("--limit-mm-per-prompt", '{"image": 1}', "--max-num-seqs", "1")
    text = assert_served_alike(VISION_MODEL, tmp_path, content, *one_tile, *limits)

    assert "red" in text.lower()
