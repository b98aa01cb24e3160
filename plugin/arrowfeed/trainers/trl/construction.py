"""What arrowfeed does around the constructor of a TRL trainer. The mixin and `enable()` both come here.

The data is loaded first, and is prepared when the constructor asks for it, which has by then checked the config and set
up the tokenizer. It never asks for prompts or for data with images, so those are prepared before it runs.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import AutoProcessor, AutoTokenizer

from arrowfeed.chat.compat import tokenizer_of
from arrowfeed.core.compat import replaced, wrapped
from arrowfeed.core.errors import warn
from arrowfeed.core.parallel import cheap_allocation
from arrowfeed.engine.entry import TOKENS
from arrowfeed.engine.peers import Peers
from arrowfeed.engine.report import Report
from arrowfeed.engine.streams import head_of
from arrowfeed.engine.workers import WORKERS
from arrowfeed.hosts import compat
from arrowfeed.hosts.fallback import warn_of_ignored
from arrowfeed.hosts.images import LeftToTRL
from arrowfeed.hosts.prompts import reward_parameters
from arrowfeed.hosts.tokenizer import set_tokens_and_template
from arrowfeed.io.files import are_paths
from arrowfeed.route.request import Request
from arrowfeed.route.resolve import resolve
from arrowfeed.settings.options import publish
from arrowfeed.settings.resolved import Settings
from arrowfeed.tokens.encoder import loading_meanwhile
from arrowfeed.trainers.data_record import DataRecord
from arrowfeed.trainers.override import has_own_preparation
from arrowfeed.trainers.trl import datasets, images
from arrowfeed.trainers.trl.completion_budget import check_completion_budget
from arrowfeed.trainers.trl.default_config import config_for
from arrowfeed.trainers.trl.folding_choice import folding_choice
from arrowfeed.trainers.trl.image_probe import UNPACKED, can_pack_images
from arrowfeed.trainers.trl.leak_probe import checks_packing, refuse_leaky_packing
from arrowfeed.trainers.trl.regrouping import check_regrouping
from arrowfeed.trainers.trl.relaxed_checks import relaxed_checks, teach_end_of_turn
from arrowfeed.trainers.trl.saved_adapter import is_saved_adapter, with_loaded_adapter
from arrowfeed.trainers.trl.state import AddedState, attributes_of
from arrowfeed.trainers.trl.traced_steps import check_weights
from arrowfeed.trainers.trl.trees import TreeChoice, collate_trees

Arguments = dict[str, Any]
"""Those of TRL's constructor, by name."""

_SKIPPED = "the trainer skipped preparation"
_VISION = "vision data, which TRL's collator prepares"


def arguments_of(constructor: Callable[..., None], trainer: Any, args: tuple, kwargs: Arguments) -> Arguments:
    _, *arguments = inspect.signature(constructor).bind(trainer, *args, **kwargs).arguments.items()
    return dict(arguments)


def construct(trainer: Any, constructor: Callable[..., None], call: Arguments) -> None:
    """Run TRL's own `__init__`."""
    state = trainer._arrowfeed = AddedState(trainer)
    trainer.prepare_reports, given_model = {}, call["model"]
    settings = Settings.of(
        config_for(state.stock, call.get("args"), given_model),
        formatting_func=call.get("formatting_func"),
        has_own_collator=call.get("data_collator") is not None,
        task_columns=frozenset(parameter.name for _, parameter in reward_parameters(call.get("reward_funcs"))),
    )
    with WORKERS.kept(), ExitStack() as meanwhile, ExitStack() as relaxed:
        meanwhile.enter_context(_loading_the_engine(call, settings))
        with Peers.of_process_group().together(), cheap_allocation():
            request = resolve(state.kind, call.get("train_dataset"), call.get("eval_dataset"), settings)
        call["args"] = request.settings.config
        if is_saved_adapter(call["model"]) and state.kind.name != "reward":
            call = with_loaded_adapter(call)
        request = _with_who_prepares_decided(trainer, request, call)
        if request.settings.unprepared or state.has_images or state.kind.generates or request.train is None:
            _prepare_ahead(trainer, request, call)
            meanwhile.enter_context(datasets.already_prepared(trainer))
        else:
            models = meanwhile.enter_context(_loaded_models(state.stock, call))
            meanwhile.enter_context(_preparing_when_asked(trainer, request, call, relaxed, models))
        if state.kind.name == "sft" and settings.fast_prepare and not request.settings.unprepared:
            relaxed.enter_context(relaxed_checks(sys.modules[state.stock.__module__], call["args"]))
        if call["model"] is not given_model:  # They have been used, and TRL would warn that they are ignored.
            meanwhile.enter_context(replaced(call["args"], "model_init_kwargs", None))
        constructor(trainer, **call)
    if state.kind.name == "sft" and state.tree_choice is None:
        state.tree_choice = TreeChoice(trainer, call, trainer.model, request.settings)
    _finish(trainer, request)


def _loading_the_engine(call: Arguments, settings: Settings) -> AbstractContextManager[None]:
    """The tokenizer's engine loads while weights are downloaded or files are read, if it is sure to be needed."""
    tokenizer = tokenizer_of(call.get("processing_class"))
    has_other_work = isinstance(call["model"], str) or are_paths(call.get("train_dataset"))
    if tokenizer is None or not has_other_work or not settings.fast_prepare or settings.skip_prepare_dataset:
        return nullcontext()
    return nullcontext() if settings.open_executor().store.has_any(TOKENS) else loading_meanwhile(tokenizer)


def _with_who_prepares_decided(trainer: Any, request: Request, call: Arguments) -> Request:
    """Note whether arrowfeed prepares images. Where TRL reads the rows itself as it trains, they stay unprepared."""
    state, settings = trainer._arrowfeed, request.settings
    state.has_images = images.are_ours_to_prepare(request, call)
    if not state.has_images:
        state.has_images = images.were_prepared_elsewhere(request, call)
    if settings.skip_prepare_dataset:
        return request.changed(unprepared=_SKIPPED)
    if call.get("environment_factory") is not None:  # The environment may make the prompts.
        return request.changed(unprepared="an environment_factory")
    if state.kind.name != "reward" and not state.has_images and images.go_to_trls_collator(request):
        if settings.fast_prepare and not state.kind.generates:
            warn_of_ignored(settings, _VISION)
        return request.changed(unprepared=_VISION)
    return request


def _prepare_ahead(trainer: Any, request: Request, call: Arguments) -> None:
    """Put the prepared datasets among the constructor's arguments."""
    state, processing_class = trainer._arrowfeed, call.get("processing_class")
    if request.splits and not request.settings.unprepared:
        processing_class = _as_the_constructor_will_have_it(request, call)
        packs = state.kind.name == "sft" and checks_packing(call["args"])
        if packs and not can_pack_images(call, request, processing_class):
            request = request.changed(**UNPACKED)
    try:
        prepared = datasets.prepare(trainer, request, processing_class, call.get("reward_funcs"))
    except LeftToTRL as left:
        if trainer.prepare_reports or not images.go_to_trls_collator(request, every_source=True):
            raise
        warn(f"TRL's own collator prepares the images, and nothing is packed ({left.reason}).")
        state.has_images = False
        request = request.changed(unprepared=_VISION, **(UNPACKED if state.kind.name == "sft" else {}))
        prepared = datasets.prepare(trainer, request, processing_class)
    call.update(args=request.settings.config, eval_dataset=prepared.eval_dataset)
    if prepared.train is not None:
        call["train_dataset"] = prepared.train.dataset


def _as_the_constructor_will_have_it(request: Request, call: Arguments) -> Any:
    """Return the tokenizer or the processor."""
    args, generates = call["args"], request.kind.generates
    if (processing_class := call.get("processing_class")) is None:
        loader: Any = AutoTokenizer if generates else AutoProcessor
        name = getattr(call["model"], "name_or_path", call["model"])
        revision = (args.model_init_kwargs or {}).get("revision")
        processing_class = loader.from_pretrained(name, revision=revision, trust_remote_code=args.trust_remote_code)
        if not generates:  # The model may be loaded before the constructor runs, which then forgets the revision.
            call["processing_class"] = processing_class
    if generates:
        return processing_class
    if getattr(args, "chat_template_path", None):  # The constructor resizes the model for the tokens that it adds.
        processing_class = copy.deepcopy(processing_class)
    set_tokens_and_template(processing_class, args)
    return processing_class


@contextmanager
def _loaded_models(stock: type, call: Arguments) -> Iterator[list[Any]]:
    """Yield a list that begins with the model, once the constructor has loaded it."""
    models = [] if isinstance(call["model"], str) else [call["model"]]

    def load(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        models.append(create(*args, **kwargs))
        return models[-1]

    with wrapped(sys.modules[stock.__module__], "create_model_from_path", load):
        yield models


def _preparing_when_asked(
    trainer: Any, request: Request, call: Arguments, relaxed: ExitStack, models: list[Any]
) -> AbstractContextManager[None]:
    """The constructor is shown one source, and a dict that gets the evaluation sets before it reads them."""
    assert request.train is not None
    sources = [source.dataset for source in request.train.sources]
    evaluation: dict[str, Any] = {}
    shown = next((dataset for dataset in sources if isinstance(dataset, IterableDataset)), sources[0])
    if isinstance(shown, Dataset):
        head_of(shown, "train")  # TRL answers an empty dataset with StopIteration.
    if len(sources) > 1 and call.get("formatting_func") and not request.settings.completion_only_loss:
        call["formatting_func"] = None  # The constructor would judge it by the columns of one source.
    evaluates = request.evaluation or request.train.settings.test_split_size
    call.update(train_dataset=shown, eval_dataset=evaluation if evaluates else None)

    def prepare_dataset(dataset: Any, processing_class: Any, *_: Any, **__: Any) -> Any:
        if trainer.prepare_reports:
            return dataset
        relaxed.close()  # TRL's own preparation asks the same helpers, and needs their true answers.
        trainer._arrowfeed.trls_attributes = attributes_of(trainer)
        if request.kind.name == "sft":
            trainer._arrowfeed.tree_choice = TreeChoice(trainer, call, models[0], request.settings)
        prepared = datasets.prepare(trainer, request, processing_class)
        trainer._arrowfeed.has_one_eval_set = None in prepared.evaluation
        evaluation.update({"eval" if key is None else key: rows.dataset for key, rows in prepared.evaluation.items()})
        return prepared.splits[0].dataset

    return replaced(trainer, compat.PREPARE, prepare_dataset)


def _finish(trainer: Any, request: Request) -> None:
    state, settings, reports = trainer._arrowfeed, request.settings, trainer.prepare_reports
    if "train" not in reports:
        if request.train is not None:
            raise RuntimeError(
                "This release of TRL did not ask for its data to be prepared, so arrowfeed has not prepared it. "
                "Upgrade arrowfeed, or use TRL's own trainer."
            )
        publish(reports, Report(name="train", path="host", reason=_SKIPPED), "train", trainer.args)
    if state.kind.generates and has_own_preparation(type(trainer), state.stock):
        warn(
            f"{state.stock.__name__} has no `_prepare_dataset`, so neither TRL nor arrowfeed calls yours. "
            "Change the data before you give it to the trainer."
        )
    check_completion_budget(trainer)
    state.lists_sources = request.train is not None and request.train.is_listed
    if state.has_one_eval_set:
        trainer.eval_dataset = trainer.eval_dataset["eval"]
    state.trls_attributes = state.trls_attributes or attributes_of(trainer)
    datasets.remember_own(trainer)
    datasets.check_folders(trainer, request)
    images.collate_images(trainer)
    collate_trees(trainer)
    trainer.add_callback(DataRecord(trainer))
    check_regrouping(trainer)
    check_weights(trainer)
    folding_choice(trainer).announce(trainer.args)
    if state.kind.name == "sft" and settings.fast_prepare and not settings.skip_prepare_dataset:
        if datasets.holds_chats(trainer, request):
            teach_end_of_turn(trainer)
        refuse_leaky_packing(trainer)
