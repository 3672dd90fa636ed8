"""The 8-bit float formats as tables, decoded from their bit patterns."""

import torch

# HiFloat8: a sign, a prefix code for the exponent's width, the exponent, then the mantissa.
_HIF8_EXPONENT_WIDTH = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}


def _decode_hif8(code):
    bits = f"{code:07b}"
    if bits.startswith("0000"):
        return 2.0 ** (code - 23) if code else 0.0
    prefix = next(prefix for prefix in _HIF8_EXPONENT_WIDTH if bits.startswith(prefix))
    end = len(prefix) + _HIF8_EXPONENT_WIDTH[prefix]
    field, mantissa = bits[len(prefix) : end], bits[end:]
    # The exponent is a sign and a magnitude whose leading 1 is not stored.
    exponent = int("1" + field[1:], 2) * (-1 if field[0] == "1" else 1) if field else 0
    return 2.0**exponent * (1 + int(mantissa, 2) / 2 ** len(mantissa))


def _decode_e4m3(code):
    exponent, mantissa = divmod(code, 8)
    return 2.0 ** (exponent - 7) * (1 + mantissa / 8) if exponent else mantissa * 2.0**-9


def values_of(name):
    """The finite values from 0 up. The last code is NaN in E4M3, and infinity in HiFloat8."""
    decode = _decode_hif8 if name == "hif8" else _decode_e4m3
    return torch.tensor(sorted(map(decode, range(128)))[:-1], dtype=torch.float64)


def round_by_table(p, name):
    """The nearest value. A tie goes up in HiFloat8, and to the even code in E4M3."""
    values = values_of(name).to(p.device)
    midpoints = (values[:-1] + values[1:]) / 2
    down, up = (torch.bucketize(p.double(), midpoints, right=right) for right in (False, True))
    return values[up if name == "hif8" else torch.where(down % 2 == 0, down, up)].to(p.dtype)
