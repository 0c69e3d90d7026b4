import struct

import numpy as np
import pytest

import tensmith
from tensmith import TensmithError

W = np.arange(6, dtype="float32").reshape(2, 3)
# One float32 2x3 tensor named "w", field by field as classic TVM writes it.
CLASSIC = b"".join(
    [
        bytes.fromhex("B79C04054F8DE5F7")
        + struct.pack("<QQQ", 0, 1, 1)
        + b"w"
        + struct.pack("<Q", 1),
        bytes.fromhex("3FA1B496F0405EDD") + struct.pack("<Qiii", 0, 1, 0, 2) + bytes([2, 32, 1, 0]),
        struct.pack("<qqq", 2, 3, 24) + W.tobytes(),
    ]
)


def test_the_bytes_are_classic_tvms():
    assert len(CLASSIC) == 121
    assert tensmith.save_params({"w": np.asfortranarray(W)}) == CLASSIC
    np.testing.assert_array_equal(tensmith.load_params(CLASSIC)["w"], W, strict=True)


def test_every_type_and_shape_comes_back():
    params = {
        f"é/{dtype}": W.astype(dtype)
        for dtype in ("bool", "int8", "uint16", "int64", "float16", "float64")
    }
    params |= {"": np.array(2.5, "float32"), "empty": np.zeros((0, 3), "int32")}
    loaded = tensmith.load_params(tensmith.save_params(params))
    assert list(loaded) == list(params)
    for name, array in params.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


def test_data_cut_short_anywhere_is_refused():
    for length in range(len(CLASSIC)):
        with pytest.raises(TensmithError, match="cut short"):
            tensmith.load_params(CLASSIC[:length])


@pytest.mark.parametrize("offset", [0, 23, 31, 40, 41, 57, 68, 69, 80, 96])
def test_damaged_headers_are_refused(offset):
    damaged = bytearray(CLASSIC)
    damaged[offset] ^= 0x70
    with pytest.raises(TensmithError, match="the params data"):
        tensmith.load_params(damaged)
