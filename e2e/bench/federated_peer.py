"""One contestant of the federated suite. In place of training, each client adds a constant."""

import copy
import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

os.environ["FLWR_LOG_LEVEL"] = "ERROR"
STEP, PORT = np.float32(0.125), 29521
CLIENTS, PARAMS, ITERATIONS = map(int, sys.argv[2:5])
DROPOUTS, TENSOR = round(float(sys.argv[5]) * CLIENTS), int(sys.argv[6])


def model() -> list[Any]:
    values = np.random.default_rng(0).random(PARAMS, np.float32) * 2 - 1
    return [values[at : at + TENSOR] for at in range(0, PARAMS, TENSOR)]


def trained(arrays: list[Any]) -> list[Any]:
    for array in arrays:
        array += STEP
    return arrays


def peak_mib(pid: str = "self") -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def emit(times: Any, final: list[Any], steps: int, peak: float, slack: float = 1e-5) -> None:
    error = max(
        np.abs(got - first - steps * STEP).max() for got, first in zip(final, model(), strict=True)
    )
    print(
        json.dumps(
            {
                "op": "round",
                "seconds": np.median(times),
                "peak_mib": peak,
                "correct": bool(error < slack),
            }
        ),
        flush=True,
    )


def with_shoal() -> None:
    from shoal import federated

    index, marks = int(os.environ["SHOAL_INDEX"]), []
    for task in federated.connect(initial=model()):
        marks.append(time.perf_counter())
        if task.kind == "train" and index >= DROPOUTS:
            task.submit(trained(task.weights), 1000)
        elif task.kind == "final" and index == CLIENTS - 1:
            # The suite has a process namespace of its own, so this is the instance's server.
            commands = {
                it.parent.name: it.read_bytes() for it in Path("/proc").glob("[0-9]*/cmdline")
            }
            [server] = (
                pid
                for pid, it in commands.items()
                if it.endswith(b"\0federate\0") and b"agent" not in it
            )
            emit(np.diff(marks)[1:], task.weights, ITERATIONS, peak_mib(server))


def flower_client() -> Any:
    from flwr.client import NumPyClient

    class Client(NumPyClient):
        def fit(self, parameters: Any, config: Any) -> Any:
            return trained(parameters), 1000, {}

    return Client().to_client()


def with_grpc() -> None:
    """Flower's streaming transport, which is its fastest, with no TLS."""
    from flwr.client import start_client
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
    from flwr.server.strategy import FedAvg

    def client() -> None:
        while socket.socket().connect_ex(("127.0.0.1", PORT)):
            time.sleep(0.1)
        start_client(
            server_address=f"127.0.0.1:{PORT}", client=flower_client(), insecure=True, max_retries=1
        )

    class Timed(FedAvg):
        def evaluate(self, server_round: int, parameters: Any) -> None:
            marks.append(time.perf_counter())

    marks: list[float] = []
    # They are forked before gRPC has any thread.
    for _ in range(CLIENTS):
        multiprocessing.get_context("fork").Process(target=client, daemon=True).start()
    strategy = Timed(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(model()),
    )
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    server.set_max_workers(4)
    start_server(server_address=f"127.0.0.1:{PORT}", server=server, config=ServerConfig(ITERATIONS))
    emit(np.diff(marks)[1:], parameters_to_ndarrays(server.parameters), ITERATIONS, peak_mib())
    for process in multiprocessing.active_children():
        process.kill()


def with_secagg() -> None:
    """One round of SecAgg+ in one process with no transport, which is a lower bound on its time."""
    from flwr.app import Context, Error, Message, RecordDict
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
    from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
    from flwr.server import LegacyContext, ServerConfig
    from flwr.server.strategy import FedAvg
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
    contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in range(1, 2 + CLIENTS)}
    app = ClientApp(client_fn=lambda context: flower_client(), mods=[secaggplus_mod])
    times, results = [], []

    def deliver(message: Any) -> Any:
        node, stage = message.metadata.dst_node_id, message.content[RECORD_KEY_CONFIGS][Key.STAGE]
        if stage == Stage.COLLECT_MASKED_VECTORS and node < 2 + DROPOUTS:
            return Message(Error(0, "it has dropped out"), reply_to=message)
        return app(copy.deepcopy(message), contexts[node])

    class Taking(FedAvg):
        def aggregate_fit(self, server_round: int, sums: Any, failures: Any) -> Any:
            results.append(sums[0][1].parameters)
            return results[0], {}

    def timed(grid: Any, context: Any) -> None:
        start = time.perf_counter()
        SecAggPlusWorkflow(11, 6)(grid, context)
        times.append(time.perf_counter() - start)

    grid: Any = SimpleNamespace(
        run=SimpleNamespace(run_id=1),
        get_node_ids=lambda: list(contexts)[1:],
        send_and_receive=lambda messages, timeout=None: list(map(deliver, messages)),
    )
    strategy = Taking(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(model()),
    )
    DefaultWorkflow(timed)(grid, LegacyContext(contexts[1], ServerConfig(1), strategy))
    emit(times, parameters_to_ndarrays(results[0]), 1, peak_mib(), 1e-3)


if __name__ == "__main__":
    {"shoal": with_shoal, "grpc": with_grpc, "secagg": with_secagg}[sys.argv[1]]()
