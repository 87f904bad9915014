"""How a response of /v1/responses ends when its request fails."""

from typing import Any

from pydantic import BaseModel

from vllm.exceptions import GenerationError


class ResponseFailed(BaseModel):
    """OpenAI's last event for it. Upstream's own response has no field for an error."""

    type: str = "response.failed"
    sequence_number: int = -1
    response: dict[str, Any]


def failed(response: dict[str, Any], error: GenerationError) -> ResponseFailed:
    cause = {"code": "server_error", "message": str(error)}
    return ResponseFailed(response=response | {"status": "failed", "error": cause})
