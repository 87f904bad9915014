"""How far an output is from its reference."""

import torch


def relative_error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest error, as a share of the largest value in its row.

    It is infinite where one of the two has NaN and the other has not.
    """
    output, expected = output.float(), expected.float()
    agrees = (output == expected) | (output.isnan() & expected.isnan())
    largest = expected.nan_to_num().abs().amax(dim=-1, keepdim=True)
    errors = ((output - expected).abs() / largest).masked_fill(agrees, 0)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item()
