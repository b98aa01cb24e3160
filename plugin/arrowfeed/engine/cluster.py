"""One function over many items, as Ray tasks.

The function goes to the cluster once, and a worker keeps it, with the tokenizer and all else that it holds. A task
carries only its item. Ray runs a task again if its worker dies, which is safe because a shard's key decides its rows.
"""

import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from arrowfeed.core import parallel
from arrowfeed.core.errors import DataError, printable, warn
from arrowfeed.engine.keys import code_key

# More tasks than cores wait, so that no worker idles and an autoscaler sees the demand.
_LEAST_WAITING, _WAITING_FOR_EACH_CORE = 64, 4
_POLL_SECONDS, _RETRIES = 0.2, 5
_CONNECT_SECONDS = 5


def connect() -> Any:
    """To a running `ray.init`, else to RAY_ADDRESS, else to the head that `ray start` runs here, else to a new one."""
    try:
        import ray
    except ImportError:
        raise ImportError("executor=\"ray\" needs Ray. Install it with: pip install 'arrowfeed[ray]'") from None
    if not ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        if address := os.environ.get("RAY_ADDRESS") or _running_head():
            ray.init(address)
            _announce(ray, f"the Ray cluster at {printable(address)}")
        else:
            ray.init("local", include_dashboard=False)
            _announce(ray, "a new Ray cluster on this machine")
    return ray


def _running_head() -> str | None:
    """A head that was killed leaves its address behind, and Ray would wait for it for minutes."""
    try:
        address = (_temporary_folder() / "ray" / "ray_current_cluster").read_text(encoding="utf-8").strip()
    except OSError:
        return None
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, ValueError):
        warn(f"The head that `ray start` ran at {address} does not answer, so it is not used. `ray stop` forgets it.")
        return None
    return address


def _temporary_folder() -> Path:
    """Return the folder under which `ray start` notes its address, as the documentation of `ray.init` describes."""
    if "RAY_TMPDIR" in os.environ:
        return Path(os.environ["RAY_TMPDIR"])
    return Path("/tmp" if sys.platform == "darwin" else tempfile.gettempdir())


def _announce(ray: Any, cluster: str) -> None:
    nodes, cores = sum(node["Alive"] for node in ray.nodes()), int(ray.cluster_resources().get("CPU", 0))
    size = f"{nodes:,} node{'s' * (nodes != 1)} and {cores:,} core{'s' * (cores != 1)}"
    print(f"arrowfeed: preparing on {cluster}, which has {size}", file=sys.stderr)


def map_on_ray(
    function: Callable[[Any], Any], items: Sequence[Any], on_wait: Callable[[], None], shared_folder: Path | None
) -> Iterator[tuple[int, Any]]:
    """Each item's place and result, as they finish. Of several errors, that of the earliest item is raised."""
    ray = connect()
    sent = [ray.put(ray.cloudpickle.dumps(function))]  # In a list, so that only a worker that lacks it fetches it.
    witness = shared_folder and _witness_in(shared_folder)
    task, waiting, errors, started = _remote(), dict[Any, int](), dict[int, BaseException](), 0
    most = max(_LEAST_WAITING, _WAITING_FOR_EACH_CORE * int(ray.cluster_resources().get("CPU", 1)))
    try:
        while waiting or (started < len(items) and not errors):
            while started < len(items) and len(waiting) < most and not errors:
                waiting[task.remote(sent, code_key(), witness, items[started])], started = started, started + 1
            on_wait()
            references = list(waiting)
            ray.wait(references, num_returns=max(1, len(references) // 8), timeout=_POLL_SECONDS)
            for reference in ray.wait(references, num_returns=len(references), timeout=0)[0]:
                place = waiting.pop(reference)
                try:
                    error, result = ray.get(reference)
                except ray.exceptions.RayError as lost:
                    error, result = RuntimeError(f"A Ray task failed, and finished shards are kept: {lost}"), None
                if error is None:
                    yield place, result
                else:
                    errors[place] = error
            if errors and min(errors) < min(waiting.values(), default=len(items)):
                raise errors[min(errors)]
    finally:
        for reference in waiting:
            ray.cancel(reference)


@cache
def _remote() -> Any:
    return connect().remote(num_cpus=1, max_retries=_RETRIES)(_run)


def _witness_in(folder: Path) -> Path:
    """A file that a worker can see only if the folder is shared."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (found := next(folder.glob("shared-*"), None)):
        (found := folder / f"shared-{uuid.uuid4().hex}").touch()
    return found


def _run(sent: list[Any], code: str, witness: Path | None, item: Any) -> tuple[Exception | None, Any]:
    """Errors that are meant for the user go back as they are, without Ray's traceback around them."""
    try:
        if code != code_key():
            raise ValueError("A Ray worker has another version of arrowfeed. Install the same on every node.")
        if witness is not None and not witness.exists():
            raise DataError(
                f"A Ray worker cannot see the cache at {witness.parents[2]}. Set prepare_cache_dir to a URL, or to a "
                "folder that all nodes share."
            )
        with parallel.cheap_allocation():
            return None, _function_in(sent[0])(item)
    except (ValueError, OSError) as error:
        return error, None


@lru_cache(maxsize=2)
def _function_in(reference: Any) -> Callable[[Any], Any]:
    import ray

    parallel.MOST_THREADS = 1
    os.environ.setdefault("RAYON_NUM_THREADS", "1")
    return ray.cloudpickle.loads(ray.get(reference))
