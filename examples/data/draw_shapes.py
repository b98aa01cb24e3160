"""Draws the pictures in shapes/, and writes a question about each to shapes.jsonl."""

import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).parent
CORNERS = {"triangle": 3, "square": 4, "circle": 64}
COLOURS = ("red", "green", "blue", "orange")
QUESTIONS = ("What is this?", "Describe the picture.", "What do you see?")

rng, rows = random.Random(0), []
for number, (question, shape, colour) in enumerate(product(QUESTIONS, CORNERS, COLOURS)):
    width, height = rng.choice([(96, 96), (128, 96), (96, 128)])
    picture = Image.new("RGB", (width, height), "white")
    centre = (width // 2 + rng.randint(-8, 8), height // 2 + rng.randint(-8, 8))
    ImageDraw.Draw(picture).regular_polygon((centre, rng.randint(26, 38)), CORNERS[shape], fill=colour)
    picture.quantize(2).save(FOLDER / (path := f"shapes/{number:02}.png"))
    turns = [("user", f"<image>{question}"), ("assistant", f"Shape: {shape}. Colour: {colour}.")]
    rows.append({"messages": [{"role": role, "content": text} for role, text in turns], "images": [path]})
(FOLDER / "shapes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
