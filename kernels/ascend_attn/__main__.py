"""`python -m ascend_attn` is `ascend-attn`."""

import sys

from ascend_attn.tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
