from tests.support import run_python
from tests.tokens.families import backend

SCRIPT = """
import multiprocessing, sys
from tokenizers import Tokenizer

def in_forked_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join()
    assert child.exitcode == 0

tokenizers = [Tokenizer.from_file(path) for path in sys.argv[1:]]
rows = ["the model learns " * 30, "a\\u088f\\fb"] * 50
# This starts the reference's thread pool.
expected = [[encoding.ids for encoding in tokenizer.encode_batch(rows)] for tokenizer in tokenizers]

def import_and_encode():
    from arrowfeed.tokens.encoder import encode
    assert [encode(tokenizer, rows).to_pylist() for tokenizer in tokenizers] == expected

in_forked_child(import_and_encode)

import pyarrow as pa
from arrowfeed.core.notes import Notes
from arrowfeed.tokens import encoder as module

encoders = [module.Encoder(tokenizer) for tokenizer in tokenizers]
large = pa.array(rows[:1] * 6000, pa.large_string())

def encode_all():
    for encoder, ids in zip(encoders, expected):
        found = encoder.encode(pa.array(rows, pa.large_string()), Notes(), add_special_tokens=True)
        assert found.to_arrow().to_pylist() == ids
    # With its serial worker busy, gigatoken would hand a large batch to its thread pool.
    with encoders[0]._engine()._fast._native._serial_worker:
        assert encoders[0].encode(large, Notes(), add_special_tokens=True)[5999].tolist() == expected[0][0]

encode_all()
# As if other threads were loading and encoding at the moment of the fork.
with module._process_lock(), encoders[0]._engine()._fast._native._returned:
    in_forked_child(encode_all)
print("finished")
"""


def test_a_forked_child_never_hangs_on_any_path(tmp_path):
    refused = backend("gpt2")
    refused.pre_tokenizer = None
    tokenizers = {"gigatoken": backend("gpt2"), "word-cache": backend("wordpiece"), "reference": refused}
    for name, tokenizer in tokenizers.items():
        tokenizer.save(str(tmp_path / name))
    paths = [tmp_path / name for name in tokenizers]
    result = run_python("-c", SCRIPT, *paths, env={"TOKENIZERS_PARALLELISM": "true"}, timeout=90)
    assert result.stdout == "finished\n"
