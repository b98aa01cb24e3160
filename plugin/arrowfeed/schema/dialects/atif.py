"""The steps of the Agent Trajectory Interchange Format. A step is a message together with what it then observed."""

from typing import Any

from arrowfeed.core.names import step_role
from arrowfeed.schema.dialects.dialect import Dialect, Object, Parts, call, objects_at, result, without_null_keys
from arrowfeed.schema.fields import Untaken
from arrowfeed.schema.values import BadValue


def _step(step: Untaken) -> list[Object] | None:
    if "role" in step or "step_id" not in step or "source" not in step:
        return None
    if (role := step_role(step)) is None:
        raise BadValue(f"a step's source is {step['source']!r:.40}", 'use "system", "user" or "agent"')
    step.take("source")
    _check_context(step)
    message = {"role": role, "content": step.pop("message", ""), "reasoning_content": step.take("reasoning_content")}
    if calls := [_call(each) for each in objects_at(step, "tool_calls")]:
        message["tool_calls"] = calls
    # The format keeps copied steps out of training, and also those that a program wrote in place of a model.
    is_copied, model_calls = step.take("is_copied_context"), step.take("llm_call_count")
    if role == "assistant" and (is_copied or model_calls == 0):
        message["weight"] = 0
    observed = [_observed(each, calls) for each in objects_at(step.open("observation"), "results")]
    ids = [each.get("id") for each in calls]
    if all(each.get("tool_call_id") in ids for each in observed):  # Many templates link results only by their order.
        observed.sort(key=lambda each: ids.index(each.get("tool_call_id")))
    own = [without_null_keys(message)] if role == "assistant" or message["content"] else []
    return own + [each for each in observed if each["role"] == "tool" or each["content"]]


def _check_context(step: Untaken) -> None:
    change = step["extra"].get("context_management") if isinstance(step.get("extra"), dict) else None
    if isinstance(change, dict) and change.get("boundary") in ("replace", "truncate"):
        cause = f"step {step.get('step_id')!r:.20} cuts the agent's context, so its later answers did not see all steps"
        raise BadValue(cause, "split the trajectory there, and start the second part with what the agent then saw")


def _call(given: Untaken) -> Object:
    given["name"] = given.take("function_name", "name")
    return call(given, given.take("tool_call_id")).value


def _observed(given: Untaken, calls: list[Object]) -> Object:
    """An agent that calls no tools, and acts through its text, is shown the outcome as a user's message."""
    content = given.pop("content", "")
    content = Parts(content) if isinstance(content, list) else content
    if not calls and "source_call_id" not in given:
        return {"role": "user", "content": content}
    return result(content, given.pop("source_call_id", calls[0].get("id") if len(calls) == 1 else None)).value


def is_agent(value: Any) -> bool:
    """Return whether this is a trajectory's `agent`, which may hold the tools."""
    if not isinstance(value, dict):
        return False
    keys = without_null_keys(value).keys()
    return "tool_definitions" in keys or {"name", "version"} <= keys <= {"name", "version", "model_name", "extra"}


ATIF = Dialect(label="ATIF steps", message=_step)
