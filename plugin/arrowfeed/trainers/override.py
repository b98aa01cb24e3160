"""Runs a trainer's own `_prepare_dataset`, with its call of `super()` answered by the route."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from arrowfeed.core.compat import replaced
from arrowfeed.hosts import compat
from arrowfeed.route.override import Answer, Override, PrepareCall


def override_of(
    trainer: Any, base: type, processing_class: Any, attributes: Callable[[], Any] = dict, method: Any = None
) -> Override | None:
    """Return None if the trainer has no `_prepare_dataset` but that of `base` and arrowfeed's.

    `attributes` gives those that the user's code has set for the preparation to read. `method` is the bound one to
    start from, if that is not the outermost.
    """
    if (original := getattr(base, compat.PREPARE, None)) is None:
        return None
    # A function that was put in the place of the library's own calls that itself, so its result is all we see.
    is_replaced = original.__module__ != base.__module__ and not original.__module__.startswith("arrowfeed.")
    if not is_replaced and not has_own_preparation(type(trainer), base):
        return None
    method = method or getattr(type(trainer), compat.PREPARE).__get__(trainer)
    signature = compat.signature_of_prepare(base.__name__)

    def run(call: PrepareCall, answer: Answer) -> Any:
        def answering(owner: Any, *args: Any, **kwargs: Any) -> Any:
            passed = passed_call(call, signature.bind(*args, **kwargs).arguments)
            passed = replace(passed, settings=passed.settings.changed(trainer_attributes=attributes()))
            with replaced(base, compat.PREPARE, original):  # The sample check calls the real method.
                return answer(passed)

        arguments = compat.call_of_prepare(signature, call.dataset, call.processing_class, call.settings, call.name)
        with nullcontext() if is_replaced else replaced(base, compat.PREPARE, answering):
            return method(*arguments.values())

    return Override(run, processing_class)


def has_own_preparation(trainer_type: type, base: type) -> bool:
    """Return whether a class before `base` has a `_prepare_dataset` that is not arrowfeed's."""
    classes = trainer_type.__mro__[: trainer_type.__mro__.index(base)]
    functions = [vars(each)[compat.PREPARE] for each in classes if compat.PREPARE in vars(each)]
    # `__module__` cannot tell, because `functools.wraps` copies it.
    modules = [getattr(function, "__globals__", {}).get("__name__", "") for function in functions]
    return not all(module.startswith("arrowfeed.") for module in modules)


def passed_call(given: PrepareCall, arguments: dict[str, Any]) -> PrepareCall:
    """Read the arguments of a call of `_prepare_dataset`. What they do not say is as in `given`."""
    settings = given.settings.read_again(arguments["args"])
    settings = settings.changed(formatting_func=arguments.get("formatting_func"))
    if (packing := arguments.get("packing")) not in (None, settings.packs(given.name)):
        settings = settings.changed(packing=packing, eval_packing=packing)
    return replace(
        given, dataset=arguments["dataset"], settings=settings, processing_class=arguments["processing_class"]
    )
