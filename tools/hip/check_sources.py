"""Check that each upstream source and op is built for HIP, or excluded by name."""

from tools.extensions.check_sources import main
from tools.extensions.language import HIP

if __name__ == "__main__":
    main(HIP)
