"""Running a Flower `NumPyClient` as it is."""

import json
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any

from shoal.federated._client import connect


def run_flower(
    client: Any, credentials: str | os.PathLike[str] | None = None, *, buffers: Iterable[int] = ()
) -> list[Any]:
    """Takes the place of `start_client`, and returns the final parameters.

    `buffers` are the places of the arrays that a server's optimiser must leave alone.
    """
    client = getattr(client, "numpy_client", client)
    final: list[Any] = []
    for task in connect(credentials, list(client.get_parameters({})) or None, buffers=buffers):
        parameters = task.weights
        if isinstance(parameters, dict):
            parameters = [parameters[name] for name in sorted(parameters)]
        config = {"server_round": task.iteration} | {
            name: _scalar(text) for name, text in task.config.items()
        }
        if task.kind == "final":
            final = parameters
        elif task.kind == "evaluate":
            loss, samples, metrics = client.evaluate(parameters, config)
            task.report(samples, {"loss": loss} | _numbers(metrics))
        else:
            parameters, samples, metrics = client.fit(parameters, config)
            task.submit(list(parameters), samples, _numbers(metrics))
    return final


def _scalar(text: str) -> Any:
    """Flower's settings have types, and a manifest's are all text."""
    try:
        value = json.loads(text)
    except ValueError:
        return text
    return value if isinstance(value, int | float | str) else text


def _numbers(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if isinstance(value, numbers.Real)}
