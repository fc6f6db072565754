"""Draw the pictures of the recipe `vision_counting`, into configs/data.

Every row asks the same question, and each answer is equally common. So the text alone gives 20%.
"""

import io
import random
from pathlib import Path

import pyarrow as pa
from PIL import Image, ImageDraw
from pyarrow import parquet

QUESTION = "How many red shapes are there? Answer with a number."
ROWS = {"train": 600, "eval": 200}
_CELL, _CELLS, _SHAPE = 32, 4, 21  # pixels, cells on a side, and pixels
_PALETTE = [255, 255, 255, 220, 30, 30, 30, 60, 220, 20, 160, 50]  # white, red, blue and green


def picture(rng, red):
    """A PNG file of so many red circles and squares, among one to four blue or green ones."""
    image = Image.new("P", (_CELL * _CELLS,) * 2)
    image.putpalette(_PALETTE)
    draw, colours = ImageDraw.Draw(image), [1] * red + rng.choices([2, 3], k=rng.randint(1, 4))
    for colour, cell in zip(colours, rng.sample(range(_CELLS**2), len(colours)), strict=True):
        x, y = (place * _CELL + rng.randint(2, 8) for place in divmod(cell, _CELLS))
        rng.choice([draw.ellipse, draw.rectangle])([x, y, x + _SHAPE, y + _SHAPE], fill=colour)
    image.save(file := io.BytesIO(), "PNG", optimize=True)
    return file.getvalue()


def main():
    rng = random.Random(0)
    for split, count in ROWS.items():
        answers = [1 + row % 5 for row in range(count)]
        rows = [
            {"prompt": QUESTION, "image": {"bytes": picture(rng, red)}, "answer": str(red)}
            for red in answers
        ]
        path = Path(__file__).parents[1] / f"configs/data/shapes_{split}.parquet"
        parquet.write_table(pa.Table.from_pylist(rows), path, compression="zstd")


if __name__ == "__main__":
    main()
