"""Search for the fastest configs and save them. The same as `ascend-attn tune`."""

import sys

from ascend_attn.tools.cli import main

if __name__ == "__main__":
    sys.exit(main(["tune", *sys.argv[1:]]))
