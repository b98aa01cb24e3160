"""Model-written exchanges, and the untidy files that hold them. A route that forgets a rule gives other examples."""

import json
import random
from dataclasses import dataclass, replace

WORDS = ["the", "a", "it", "is", "on", "and", "we", "can", "see", "that", "water", "light", "café", "1024", "it's"]
MAX_LENGTH = 96
SECRET, SCRUBBED = "jo@example.org", "someone"
TEST_QUESTION = "Which river runs through the old town of Varnholm?"
NOTE = "This note was written by the person who checked the row."
BAD_ROW = 20
"""Its index in the file of chats. It lies beyond the first rows, by which a dataset's shape is judged."""


@dataclass(frozen=True)
class Exchange:
    number: int
    question: str
    answer: str
    worse: str
    ending: str = ""
    """What the file has after the answer, and a repair removes."""

    @property
    def text(self):
        return f"{self.question} {self.answer}"

    def scrubbed(self):
        return replace(self, question=self.question.replace(SECRET, SCRUBBED))


def _exchange(number):
    rng = random.Random(number)
    question, answer, worse = (" ".join(rng.choices(WORDS, k=rng.randint(2, 6))) for _ in range(3))
    sender = f" Tell {SECRET}" if number % 3 == 0 else ""
    return Exchange(number, f"Is {number} {question}?{sender}", f"Yes, {answer}.", f"No, {worse}.")


def _chats():
    chats = [_exchange(number) for number in range(48)]
    chats[17] = replace(chats[17], ending="<|im_end|>")
    chats[22] = replace(chats[22], answer="Yes," + " and so on" * 40)
    chats[25] = replace(chats[25], question="Is it" + " this or that" * 40 + "?")
    chats[28] = replace(chats[28], question=f"Quick: {TEST_QUESTION}")
    return (*chats, chats[4])


CHATS = _chats()
"""Among them are one to repair, a long answer, a long question, a test question and a copy."""
TABLE = tuple(_exchange(number) for number in range(100, 148))
"""A second source, whose columns have names of their own."""
EVALUATION = (*(_exchange(number) for number in range(200, 203)), CHATS[7])
"""Its last row is in the training data too."""


def write_lines(file, rows, *, cut_off=False):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"conversations": [{"from\n' * cut_off)
