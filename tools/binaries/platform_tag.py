"""A wheel's platform tag, from the symbol versions that its libraries really use."""

from collections.abc import Iterable
from pathlib import Path

from auditwheel.architecture import Architecture
from auditwheel.libc import Libc
from auditwheel.policy import WheelPolicies

from tools.binaries.elf import read_linkage


def platform_tag(libraries: Iterable[Path]) -> str:
    """Return manylinux_2_28, which torch needs, or the later tag that `libraries` do.

    Only symbol versions count. `auditwheel show` would also want torch's libraries
    and the driver inside the wheel, where they do not belong.
    """
    used = {str(path): set(read_linkage(path).symbol_versions) for path in libraries}
    policies = WheelPolicies(libc=Libc.GLIBC, arch=Architecture.detect())
    oldest = policies.get_policy_by_name(
        f"manylinux_2_28_{Architecture.detect().value}"
    )
    needed = policies.versioned_symbols_policy(used)
    return min(oldest, needed, key=lambda policy: policy.priority).name
