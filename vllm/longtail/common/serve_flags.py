"""The flags of `vllm serve`, for our commands that start an engine."""

import argparse
from collections.abc import Sequence

from vllm.entrypoints.common import cli_args
from vllm.entrypoints.common.startup import cli_env_setup
from vllm.exceptions import VLLMClientError
from vllm.utils.argparse_utils import FlexibleArgumentParser


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> None:
        raise argparse.ArgumentError(None, message)


def parse(model: str, flags: Sequence[str]) -> argparse.Namespace:
    """Raises ArgumentError for what `vllm serve` would refuse with any model."""
    cli_env_setup()
    parser = cli_args.make_arg_parser(_Parser())
    try:
        args = parser.parse_args([f"--model={model}", *flags])
        cli_args.validate_parsed_serve_args(args)
    except (ValueError, TypeError, OSError, VLLMClientError) as error:
        raise argparse.ArgumentError(None, str(error)) from None
    if args.model_tag or args.model != model:
        stray = args.model_tag or args.model
        raise argparse.ArgumentError(None, f"{stray} is among the flags")
    return args
