"""Runs a trainer's own `_prepare_dataset`, with its call of `super()` answered by the route."""

import inspect
from dataclasses import replace
from typing import Any

from arrowfeed.core.compat import replaced
from arrowfeed.hosts import compat
from arrowfeed.route.override import Answer, Override, PrepareCall

_ATTRIBUTES = ("chat_template", "completion_only_loss")
"""TRL's preparation reads these from the trainer, so an override may set them before it calls `super()`."""


def override_of(trainer: Any, base: type, processing_class: Any, method: Any = None) -> Override | None:
    """Return None unless a class between the trainer's own and `base` has the method.

    `method` is the bound one to start from, if that is not the outermost.
    """
    classes = type(trainer).__mro__
    own = [each for each in classes[: classes.index(base)] if compat.PREPARE in vars(each)]
    if not hasattr(base, compat.PREPARE) or all(each.__module__.startswith("arrowfeed.") for each in own):
        return None
    method = method or getattr(type(trainer), compat.PREPARE).__get__(trainer)
    original = getattr(base, compat.PREPARE)
    signature = inspect.signature(original.__get__(trainer))

    def run(call: PrepareCall, answer: Answer) -> Any:
        before = {name: vars(trainer).get(name) for name in _ATTRIBUTES}

        def answering(owner: Any, *args: Any, **kwargs: Any) -> Any:
            passed = passed_call(call, signature.bind(*args, **kwargs).arguments)
            changed = {name: vars(trainer).get(name) for name in _ATTRIBUTES if vars(trainer).get(name) != before[name]}
            settings = passed.settings.changed(trainer_attributes={**passed.settings.trainer_attributes, **changed})
            # The preparation itself calls the real method, for the sample check.
            with replaced(base, compat.PREPARE, original):
                return answer(replace(passed, settings=settings))

        arguments = compat.call_of_prepare(signature, call.dataset, call.processing_class, call.settings, call.name)
        with replaced(base, compat.PREPARE, answering):
            return method(*arguments.values())

    return Override(run, processing_class)


def passed_call(given: PrepareCall, arguments: dict[str, Any]) -> PrepareCall:
    """Read the arguments of a call of `_prepare_dataset`. What they do not say is as in `given`."""
    settings = given.settings.read_again(arguments["args"])
    settings = settings.changed(formatting_func=arguments.get("formatting_func"))
    if (packing := arguments.get("packing")) not in (None, settings.packs(given.name)):
        settings = settings.changed(packing=packing, eval_packing=packing)
    return replace(
        given, dataset=arguments["dataset"], settings=settings, processing_class=arguments["processing_class"]
    )
