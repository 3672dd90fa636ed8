"""The entry point of `ascend-attn`.

This lives outside the package because the doctor has to run when torch or Triton cannot be
imported.
"""

import sys

from ascend_attn_doctor.checks import describe_error, doctor


def main() -> int:
    if sys.argv[1:] == ["doctor"]:
        return doctor()
    try:
        from ascend_attn.tools import cli
    except Exception as error:
        print(
            f"ascend-attn: {describe_error(error)}\n`ascend-attn doctor` says how to mend it.",
            file=sys.stderr,
        )
        return 2
    return cli.main()
