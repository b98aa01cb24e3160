"""Each fault ends in the right data or a clear error, and finished shards are kept."""

import json
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import arrowfeed
from arrowfeed import DataError
from arrowfeed.cli.main import main
from arrowfeed.engine.export import check_destination
from arrowfeed.io.files import as_path
from tests.cluster.servers import SECRET, end
from tests.cluster.test_end_to_end import lines
from tests.trainers.trl.both import build, rows_of

pytestmark = [pytest.mark.cluster, pytest.mark.filterwarnings("ignore")]
ROWS = rows_of("chat", 6000)
SMALL_SHARDS = (
    "import sys, arrowfeed.engine.chain as chain, arrowfeed.engine.load as load; from arrowfeed.cli.main import main; "
    "chain.SHARD_BYTES = load.FILE_BYTES_PER_SHARD = 100_000; main(sys.argv[1:])"
)


@pytest.fixture(autouse=True)
def source(bucket, s3, monkeypatch):
    monkeypatch.setattr("arrowfeed.engine.load.FILE_BYTES_PER_SHARD", 100_000)
    monkeypatch.setattr("arrowfeed.engine.chain.SHARD_BYTES", 100_000)
    s3.pipe(
        {f"{bucket}/data/{start:05}.jsonl": lines(ROWS[start : start + 1000]) for start in range(0, len(ROWS), 1000)}
    )
    return f"{bucket}/data"


@pytest.fixture
def prepare(source, bucket, small):
    def run(**settings):
        made = arrowfeed.prepare_dataset(source, small, executor="ray", prepare_cache_dir=f"{bucket}/cache", **settings)
        made.save(f"{bucket}/ready")
        return made

    return run


@pytest.fixture
def is_right(source, bucket, small):
    return lambda **settings: (
        list(arrowfeed.load_data(f"{bucket}/ready"))
        == arrowfeed.prepare_dataset(source, small, **settings).dataset.to_list()
    )


@pytest.fixture
def driver(source, bucket, model_folder):
    started = []

    def start(*flags):
        places = ["--dataset_name", source, "--prepare_cache_dir", f"{bucket}/cache", "--output_dir", f"{bucket}/ready"]
        command = [
            sys.executable,
            "-c",
            SMALL_SHARDS,
            "prepare",
            "--model_name_or_path",
            model_folder,
            "--executor",
            "ray",
        ]
        started.append(subprocess.Popen([*command, *places, *flags], stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        end(process)


def wait_for(condition):
    deadline = time.monotonic() + 150
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def holding(proxy, under, after):
    """Uploads there go through so many times, and the rest wait until the list that it gives is cleared."""
    held = [True]

    def fault(method, path):
        while held and method == "PUT" and under in path and len(proxy.shards("PUT", under)) > after:
            held.append(path)
            time.sleep(0.02)

    proxy.fault = fault
    return held


def test_a_killed_worker(prepare, is_right, proxy, cluster):
    held = holding(proxy, "/tokens/", 1)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(prepare)
        try:
            wait_for(lambda: held[1:])
            (workers := cluster.busy_workers())[0].kill()
            workers[-1].kill()
        finally:
            held.clear()
        done.result()
    assert is_right()


@pytest.mark.parametrize("under", ["/tokens/", "/ready/"])
def test_a_killed_driver(driver, is_right, proxy, s3, bucket, under):
    held, first = holding(proxy, under, 3), driver()
    try:
        wait_for(lambda: held[1:])
        end(first)
    finally:
        held.clear()
    with pytest.raises(DataError, match="has not finished" if under == "/ready/" else "No file or folder matches"):
        arrowfeed.load_data(f"{bucket}/ready")
    finished = [name.removesuffix("entry.json") for name in s3.glob(f"{bucket}/cache/v1/tokens/*/entry.json")]
    proxy.requests.clear()
    assert (second := driver()).wait(200) == 0, second.stderr.read()
    assert len(finished) >= 2
    assert not [name for name in finished if proxy.shards("PUT", name)]
    assert is_right()


@pytest.mark.parametrize("length", [1024, 50], ids=["the same data", "other data"])
def test_two_drivers_on_one_output(driver, is_right, proxy, length):
    both = []

    def fault(method, path):  # Neither commits until both have begun.
        if (method, path.rpartition("/")[2]) == ("PUT", "arrowfeed.unfinished"):
            both.append(path)
            wait_for(lambda: both[1:])

    proxy.fault, drivers = fault, {1024: driver(), -1: driver("--max_length", str(length))}
    codes = [process.wait(250) for process in drivers.values()]
    errors = [each.stderr.read() for each in drivers.values() if each.returncode]
    assert sorted(codes) == ([0, 0] if length == 1024 else [0, 1]), errors
    assert all("Another run has meanwhile written" in error for error in errors)
    assert is_right(max_length=1024 if codes[0] == 0 else length)


@pytest.mark.parametrize("kind", [503, "drop", "cut"])
def test_a_server_that_fails_each_first_request(prepare, is_right, proxy, kind):
    asked = Counter()

    def fault(method, path):
        asked[method, path] += 1
        is_chosen = asked[method, path] == 1 and len(asked) % 3 == 0 and (kind != "cut" or method == "GET")
        return kind if is_chosen else None

    proxy.fault = fault
    prepare()
    assert is_right()
    assert len(asked) > 100


def test_a_cached_shard_that_is_cut_short_is_built_again(prepare, is_right, s3, bucket):
    prepare()
    for kind in ("loaded", "tokens", "sft"):
        s3.pipe(name := s3.glob(f"{bucket}/cache/v1/{kind}/*/*.arrow")[0], s3.cat(name)[:-64])
    assert prepare().report.shards_built == 1
    assert is_right()


def test_a_cached_shard_that_was_altered_is_named_and_then_built_again(prepare, is_right, s3, bucket, cluster):
    prepare()
    s3.pipe(name := s3.glob(f"{bucket}/cache/v1/tokens/*/*.arrow")[0], s3.cat(name)[:-64] + bytes(64))
    for copy in cluster.folder.glob("cache*/v1/downloads/*/rows.arrow"):
        copy.unlink()
    with pytest.raises(DataError, match=r"The cached shard .* is damaged. Run again"):
        prepare(max_length=60)
    prepare(max_length=60)
    assert is_right(max_length=60)


def test_a_prepared_shard_that_is_cut_short_stops_training_by_name(prepare, s3, bucket, small):
    prepare()
    name = json.loads(s3.cat(f"{bucket}/ready/arrowfeed.json"))["shards"]["train"][-1][0]
    s3.pipe(path := f"{bucket}/ready/train/{name}.arrow", s3.cat(path)[:-8])
    with pytest.raises(DataError, match=f"{name}.arrow is cut short"):
        build(arrowfeed, f"{bucket}/ready", small, per_device_train_batch_size=4, max_steps=2000).train()


@pytest.mark.parametrize(("method", "under"), [("", "data"), ("GET", "/data"), ("PUT", "/cache/"), ("PUT", "/ready/")])
def test_missing_permission(prepare, is_right, proxy, method, under):
    proxy.fault = lambda own, path: 403 if own.startswith(method) and under in path else None
    with pytest.raises(PermissionError, match=f"s3://.*{under}.* was refused.*credentials") as raised:
        prepare()
    assert SECRET not in str(raised.value)
    proxy.fault = lambda own, path: None
    prepare()
    assert is_right()


def test_a_bad_row_is_named_by_file_and_line(prepare, s3, source):
    for start, bad in ((2000, b'{"messages": []}\n'), (4000, b'{"messages": null}\n')):
        s3.pipe(f"{source}/{start:05}.jsonl", lines(ROWS[:700]) + bad + lines(ROWS[:299]))
    with pytest.raises(
        DataError, match=f"^{source}/02000.jsonl line 701, column 'messages': the list of messages is empty"
    ):
        prepare()
    s3.pipe(f"{source}/05000.jsonl", lines(ROWS[:10]) + b"{broken\n")
    with pytest.raises(DataError, match=f"^{source}/05000.jsonl line 11: the text is not valid JSON"):
        prepare()
    skipped = prepare(on_bad_row="skip").report.skipped
    assert [line.removeprefix(source)[:20] for line in skipped] == [
        "/05000.jsonl line 11",
        "/02000.jsonl line 70",
        "/04000.jsonl line 70",
    ]


def test_the_cache_is_listed_and_pruned(prepare, s3, bucket, capsys):
    prepare()
    s3.pipe(
        {f"{bucket}/cache/v1/sft/notes.txt": b"mine", f"{bucket}/cache/v1/sft/{'a' * 32}/{'b' * 32}.arrow": b"left"}
    )
    main(["cache", "--cache_dir", f"{bucket}/cache"])
    assert {"loaded", "tokens", "sft", "unfinished"} <= set(capsys.readouterr().out.split())
    main(["cache", "prune", "--older_than", "1h", "--cache_dir", f"{bucket}/cache"])
    assert "Removed 0 bytes in 0 entries" in capsys.readouterr().out
    main(["cache", "prune", "--all", "--cache_dir", f"{bucket}/cache"])
    assert sorted(name.rpartition("/")[2] for name in s3.find(f"{bucket}/cache")) == [f"{'b' * 32}.arrow", "notes.txt"]


def test_a_wrong_bucket_is_named_before_any_work(source, bucket, model_folder, proxy, tmp_path):
    (config := tmp_path / "mix.yaml").write_text(
        json.dumps({"model_name_or_path": model_folder, "datasets": [{"path": source}]})
    )
    with pytest.raises(SystemExit, match=r"Writing s3://missing/ready.*Check the name of the bucket"):
        main(["prepare", "--config", str(config), "--output_dir", "s3://missing/ready"])
    with pytest.raises(SystemExit, match=f"No file or folder matches {bucket}/redy"):
        main(["inspect", "--config", str(config), "--dataset_name", f"{bucket}/redy"])
    assert not [path for method, path in proxy.requests if method == "GET" and path.endswith(".jsonl")]


def test_drivers_that_look_at_an_empty_output_together_all_accept_it(bucket):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(check_destination, [as_path(f"{bucket}/ready")] * 100)) == [None] * 100
