"""tools.extensions.exclusions, whose defaults are for sm70."""

from tools.extensions.exclusions import Exclusion, Exclusions, Refusal, load, unlisted
from tools.extensions.language import SM70

TABLE = SM70.table

__all__ = ["TABLE", "Exclusion", "Exclusions", "Refusal", "load", "unlisted"]
