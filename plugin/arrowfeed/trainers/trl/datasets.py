"""A TRL trainer's datasets through the route: those of its constructor, and those that it is given later."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from arrowfeed.core.compat import replaced
from arrowfeed.core.names import IMAGE_REFS
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import FAST
from arrowfeed.engine.streams import head_of
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import unreadable_for_trl
from arrowfeed.hosts.prepared import check_prepared
from arrowfeed.hosts.prepared_labels import has_chats, sources_of
from arrowfeed.hosts.prepared_tokens import check_highest_id
from arrowfeed.io.files import are_paths
from arrowfeed.io.prepared import prepared_splits
from arrowfeed.route.mixtures import is_entry_list
from arrowfeed.route.override import PrepareCall
from arrowfeed.route.prepare import PreparedRequest, prepare_splits
from arrowfeed.route.request import Request
from arrowfeed.route.resolve import resolve, split_of_data
from arrowfeed.trainers.data_record import with_mixed_metrics
from arrowfeed.trainers.override import override_of, passed_call
from arrowfeed.trainers.trl.completion_budget import check_prompts
from arrowfeed.trainers.trl.images import collate_images
from arrowfeed.trainers.trl.leak_probe import refuse_leaky_packing
from arrowfeed.trainers.trl.prompts import as_trl_takes_them
from arrowfeed.trainers.trl.reference_logps import cache_reference_logps
from arrowfeed.trainers.trl.trees import are_trees, collate_trees

_MARKS_OF_PREPARED_ROWS = {"labels", "chosen_ids", "completion_ids"}


def prepare(
    trainer: Any, request: Request, processing_class: Any, rewards: Any = None, method: Any = None
) -> PreparedRequest:
    """`method` is the `_prepare_dataset` to start from, if the trainer's outermost one is running already."""
    state, settings = trainer._arrowfeed, request.settings
    attributes = partial(state.changed_attributes, trainer)
    request = request.changed(trainer_attributes=attributes())
    has_no_override = settings.skip_prepare_dataset or (method and method.__module__ == state.stock.__module__)
    override = None if has_no_override else override_of(trainer, state.stock, processing_class, attributes, method)
    prepared = _as_trees_if_possible(trainer, request, processing_class, override)
    if state.kind.generates:
        state.longest_prompt = max(state.longest_prompt, check_prompts(prepared, settings.config))
        prepared = as_trl_takes_them(prepared, request, rewards)
    state.later_settings = state.later_settings or prepared.settings
    for rows in prepared.splits:
        _remember(trainer, rows.dataset)
        precomputes = getattr(settings.config, "precompute_ref_log_probs", False)
        if precomputes and rows.report.path == FAST and isinstance(rows.dataset, Dataset):
            cache_reference_logps(trainer, rows.dataset)
    return prepared


def _as_trees_if_possible(trainer: Any, request: Request, processing_class: Any, override: Any) -> PreparedRequest:
    """The guard costs a few passes, so under "auto" it runs only once the data has turned out to have trees."""
    state, reports = trainer._arrowfeed, trainer.prepare_reports
    earlier_reports, choice = dict(reports), state.tree_choice
    if choice is not None:
        if request.settings.tree_rows is True:
            choice.check_the_model()
        request = request.changed(tree_obstacle=choice.reason_against)
    # The checks stay outside this block. A collective would time out while another rank is still preparing.
    with Peers.of_process_group().together(), replaced(state, "is_preparing", True):
        prepared = prepare_splits(request, processing_class, reports, override)
    has_trees = [are_trees(rows.dataset, rows.report) for rows in prepared.splits]
    if choice is not None and choice.reason_against is None:
        choice.check_the_rows(has_trees)
        if choice.obstacle:
            reports.clear()
            reports.update(earlier_reports)
            return _as_trees_if_possible(trainer, request, processing_class, override)
    state.has_trees |= any(has_trees)
    state.has_plain_rows |= not all(has_trees)
    state.trains_on_trees |= prepared.train is not None and has_trees[0]
    return prepared


def already_prepared(trainer: Any) -> AbstractContextManager[None]:
    """Inside the block, TRL's calls of `_prepare_dataset` get prepared rows back, without reaching an override."""
    if not hasattr(trainer._arrowfeed.stock, compat.PREPARE):
        return nullcontext()
    method = getattr(trainer, compat.PREPARE)

    def prepare_dataset(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset if id(dataset) in trainer._arrowfeed.prepared else method(dataset, *args, **kwargs)

    return replaced(trainer, compat.PREPARE, prepare_dataset)


def remember_own(trainer: Any) -> None:
    """The constructor may have added the reference's log-probabilities, which makes new datasets."""
    evaluation = trainer.eval_dataset
    for dataset in (trainer.train_dataset, *(evaluation.values() if isinstance(evaluation, dict) else [evaluation])):
        _remember(trainer, dataset)


def _remember(trainer: Any, dataset: Any) -> None:
    if isinstance(dataset, Dataset | IterableDataset):
        trainer._arrowfeed.prepared[id(dataset)] = dataset


def holds_chats(trainer: Any, request: Request) -> bool:
    if trainer.prepare_reports["train"].template:
        return True
    sources = request.train.sources if request.train else ()
    return any(has_chats(sources_of(split, "sft")) for source in sources for split in prepared_splits(source.dataset))


def check_folders(trainer: Any, request: Request) -> None:
    """Check prepared folders against the model, and against the tokenizer if the route has not done that."""
    if request.kind.generates:
        return
    for dataset in (source.dataset for split in request.splits for source in split.sources):
        splits = prepared_splits(dataset)
        if request.settings.unprepared:
            check_prepared(dataset, trainer.processing_class, trainer.args, request.kind.name)
        if not splits or IMAGE_REFS in (dataset.column_names or ()):  # An image token may have no embedding.
            continue
        if (size := getattr(trainer.model.get_input_embeddings(), "num_embeddings", None)) is None:
            continue
        problem = (
            f"the model has embeddings for only {size:,} tokens. If tokens were added to the tokenizer, call "
            "`model.resize_token_embeddings(len(tokenizer))`."
        )
        for split in splits:
            check_highest_id(split, size, problem)


def _prepared_later(trainer: Any, data: Any, name: str, **changes: Any) -> Any:
    """Prepare data as the constructor prepares an evaluation set, under the config as it is now."""
    state = trainer._arrowfeed
    if isinstance(data, dict) and any(id(each) in state.prepared for each in data.values()):
        raw = _prepared_later(
            trainer, {key: each for key, each in data.items() if id(each) not in state.prepared}, name
        )
        return {**data, **(raw or {})}
    if data is None or id(data) in state.prepared:
        return data
    settings = state.later_settings.read_again(trainer.args).changed(**changes)
    request = resolve(state.kind, None, data, settings, name=name)
    check_folders(trainer, request)
    if state.kind.takes_images(settings, trainer.processing_class) and request.holds_images():
        state.has_images = True
    prepared = prepare(trainer, request, trainer.processing_class)
    collate_images(trainer)
    collate_trees(trainer)
    if state.has_trees:  # With nothing but trees so far, the model has not been probed.
        refuse_leaky_packing(trainer)
    return prepared.eval_dataset


def prepare_dataset_hook(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Answer a call of `_prepare_dataset` by the user's own code. `method` is the next one in line."""
    state = trainer._arrowfeed
    if state.is_preparing:
        return method(*args, **kwargs)
    signature = compat.signature_of_prepare(state.stock.__name__)
    arguments = signature.bind(*args, **kwargs).arguments
    if id(dataset := arguments["dataset"]) in state.prepared:
        return dataset
    name = str(arguments["dataset_name"])
    given = PrepareCall(dataset=dataset, settings=state.later_settings, processing_class=None, name=name)
    call = passed_call(given, arguments)
    split = split_of_data(dataset, state.kind, call.settings.without_mixing(), name)
    request = Request(kind=state.kind, settings=split.settings, train=None, evaluation={None: split})
    prepared = prepare(trainer, request, call.processing_class, method=method)
    if hasattr(trainer, "accelerator"):  # Inside the constructor, that is still to come.
        collate_trees(trainer)
    return prepared.eval_dataset


def evaluate_hook(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    data = args[0] if args else kwargs.pop("eval_dataset", None)
    if not (isinstance(data, str) and isinstance(trainer.eval_dataset, dict) and data in trainer.eval_dataset):
        data = _prepared_later(trainer, data, "eval")
    with already_prepared(trainer):
        return with_mixed_metrics(trainer, method(data, *args[1:], **kwargs))


def predict_hook(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    data = args[0] if args else kwargs.pop("test_dataset")
    if not _is_ready_to_predict(trainer, data):
        # A prediction belongs to one example.
        data = _prepared_later(trainer, data, "test", eval_packing=False, tree_rows=False)
        if isinstance(data, dict):
            raise TypeError(f"`predict` takes one dataset, but was given {list(data)}. Call it for each.")
        if getattr(trainer.args, "precompute_ref_log_probs", False):
            size = trainer.args.precompute_ref_batch_size or trainer.args.per_device_eval_batch_size
            data = getattr(trainer, compat.PRECOMPUTE)(data, "test", size)
    return method(data, *args[1:], **kwargs)


def _is_ready_to_predict(trainer: Any, data: Any) -> bool:
    """TRL's own `predict` prepares nothing, so its users pass rows that they have prepared."""
    if not isinstance(data, Dataset | IterableDataset):
        return not (isinstance(data, dict) or are_paths(data) or is_entry_list(data, trainer._arrowfeed.later_settings))
    return not prepared_splits(data) and not _MARKS_OF_PREPARED_ROWS.isdisjoint(head_of(data, "test").column_names)


def explaining_unread_prompts(trainer: Any, method: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """A trainer that generates reads the rows that were left to it only at its first step."""
    try:
        return method(*args, **kwargs)
    except KeyError as error:
        rows, report = next(iter((*args, *kwargs.values()))), trainer.prepare_reports["train"]
        if error.args != ("prompt",) or report.path == FAST or not isinstance(rows, list) or "prompt" in rows[0]:
            raise
        name = "train" if trainer.model.training else "eval"
        raise unreadable_for_trl(name, list(rows[0]), str(report.reason), error) from error
