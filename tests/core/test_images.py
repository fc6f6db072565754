import io
import pickle
import struct
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.images import Image
from tests.tiny_vision import image, picture


def saved(given, kind="PNG", **options):
    given.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def flat(mode, colour):
    return PIL.Image.new(mode, (8, 8), colour)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(flat("L", 100)), (100, 100, 100)),
        (saved(flat("1", 1)), (255, 255, 255)),
        (saved(flat("I;16", 100 * 257)), (100, 100, 100)),
        (saved(flat("F", 0.2), "TIFF"), (51, 51, 51)),
        (saved(flat("RGB", (9, 90, 200)).quantize(), "GIF"), (9, 90, 200)),
        (saved(flat("P", 0), transparency=0), (255, 255, 255)),
        (saved(flat("RGBA", (255, 0, 0, 51))), (255, 204, 204)),
        (saved(flat("LA", (0, 0))), (255, 255, 255)),
        (saved(flat("CMYK", (255, 0, 0, 0)), "JPEG"), (0, 255, 255)),
    ],
    ids=range(9),
)
def test_each_mode_becomes_the_colour_that_a_viewer_shows(data, colour):
    for one in Image.from_bytes(data), Image.from_pil(PIL.Image.open(io.BytesIO(data))):
        assert one.open().getpixel((3, 3)) == colour


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_a_photo_is_turned_as_its_exif_says(kind):
    for orientation in range(1, 9):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        data = saved(picture(0), kind, exif=exif)
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
        for one in Image.from_bytes(data), Image.from_pil(PIL.Image.open(io.BytesIO(data))):
            assert one.size == upright.size and np.array_equal(one.open(), upright)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
def test_a_file_that_is_cut_short_is_refused(kind):
    data = saved(picture(0, (200, 200)), kind)
    for length in 0, 10, len(data) // 2:
        with pytest.raises(InputError, match=r"a\.png is (damaged|not an image)"):
            Image.from_bytes(data[:length], "a.png")


@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    data = image(0).read()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(InputError, match="over the limit of 80,000,000 pixels"):
        Image.from_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_an_image_on_disk_takes_its_bytes_to_a_worker_and_notices_a_change(tmp_path):
    (path := tmp_path / "a.png").write_bytes(image(0).read())
    stored = replace(image(0), source=path)
    sent = pickle.dumps([stored] * 8)
    assert len(sent) < 2 * stored.file_size + 200
    path.write_bytes(image(1).read())
    assert pickle.loads(sent)[7].read() == image(0).read()
    with pytest.raises(InputError, match="has changed"):
        stored.open()
