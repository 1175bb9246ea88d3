"""An instance's life: its clients' comings and goings, and its servers'."""

import json
import os
import signal
import socket
import socketserver
import subprocess
import sys
import threading

import numpy as np
import pytest
import safetensors.numpy
import shoal
from federation import PLAIN, in_background, until
from shoal import federated
from test_strategies import FIRST, expected, train

ONE = {"w": np.zeros(3, np.float32)}
ADAM = {"name": "FedAdam", "learningRate": 0.1}


def add_one(task):
    return task.submit({"w": task.weights["w"] + 1}, 1, {"loss": task.iteration})


def train_unless_late(number, task):
    task.submit = lambda *arguments, own=task.submit: own(*arguments) or True
    train(number, task)


@pytest.mark.parametrize("servers", [1, 2])
def test_a_server_killed_in_any_round_loses_neither_model_nor_optimiser(instance, servers):
    rounds = ["join,call=2", "shares,call=2", "update,call=3", "vouch", "reveal", "publish,call=3"]
    instance.env["SHOAL_FAULTS"] = ";".join(f"server=all,during={it}" for it in rounds)
    final = instance.start(5, 4, servers=servers, strategy=ADAM).clients(
        5, FIRST, train_unless_late
    )
    assert np.abs(final["w"] - expected(**ADAM)["w"]).max() < 3e-5
    struck = {it.name.split("-")[1] for it in instance.folder.glob(".shoal/fl/latest/fault-*")}
    assert len(struck) == len(rounds) and instance.status()["iteration"] == 4


def victim(path):
    for task in federated.connect(path, ONE):
        task.kind == "final" or task.submit({"w": task.weights["w"] + 6}, 1)


def test_a_client_killed_in_any_round_counts_wholly_or_not_at_all(instance, tmp_path):
    instance.start(5, 12, cohort={"minUpdates": 4, "joinWindowSeconds": 300})
    rounds = ["join", "shares", "update", "vouch", "reveal"]
    faults = ";".join(f"client=0,during={it}" for it in rounds)
    env = os.environ | {"SHOAL_FAULTS": faults, "SHOAL_INDEX": "0", "SHOAL_SCRATCH": str(tmp_path)}
    command, ends = instance.command(victim, str(instance.enroll("victim"))), []
    futures = [instance.client(name, ONE, add_one) for name in "abcd"]
    while 0 not in ends:
        ends.append(subprocess.run(command, env=env, timeout=180, check=False).returncode)
        assert ends[-1] in (0, -signal.SIGKILL)
    finals, updates = instance.finish(futures), [it["updates"] for it in instance.export()[1]]
    assert len(ends) == len(rounds) + 1 and sorted(updates) == [4] * 2 + [5] * 10
    assert (
        finals[0]["w"] == pytest.approx(2 * 1 + 10 * 2)
        and not instance.status()["failedIterations"]
    )


def test_servers_that_regroup_at_the_end_wait_only_for_clients_that_lack_the_model(instance):
    instance.start(3, 1)
    slow = federated.connect(instance.enroll("slow"), ONE)
    others = [instance.client(name, ONE, add_one) for name in "ab"]
    add_one(next(slow))
    until(lambda: all(it.done() for it in others))
    instance.shoal("scale fl --local --servers 2")
    until(lambda: instance.status()["readyWorkers"] == 2)
    assert [task.kind for task in slow] == ["final"] and instance.finish(others)


def test_a_draw_of_noise_that_a_dying_server_wastes_is_charged(instance):
    # The first model, the first charge, and then the first iteration.
    instance.env["SHOAL_FAULTS"] = "server=0,during=publish,call=3"
    privacy = {"clipNorm": 1, "noiseMultiplier": 10}
    instance.start(3, 19, privacy=privacy).clients(3, ONE, lambda _, task: add_one(task))
    assert instance.status()["epsilon"] == pytest.approx(4.1616, abs=1e-3)


def test_going_back_past_damaged_checkpoints_gives_no_budget_back(instance):
    def answer(task):
        if task.iteration == 3:
            assert may_go_on.wait(100)
        add_one(task)

    privacy, may_go_on = {"clipNorm": 1, "noiseMultiplier": 10}, threading.Event()
    instance.start(3, 18, privacy=privacy)
    futures = [instance.client(name, ONE, answer) for name in "abc"]
    until(lambda: instance.status().get("iteration") == 2)
    instance.process.kill()
    instance.process.wait(60)
    # The second iteration and its charge. Each counts as a draw, which makes 20 in all.
    for path in sorted(instance.folder.glob(".shoal/fl/latest/**/state.safetensors"))[-2:]:
        path.write_bytes(b"damaged")
    instance.start(3, 18, ["--resume"], privacy=privacy)
    may_go_on.set()
    instance.finish(futures)
    assert instance.status()["epsilon"] == pytest.approx(4.1616, abs=1e-3)


def test_a_budget_that_affords_no_iteration_fails_the_instance(instance):
    instance.start(3, privacy={"clipNorm": 1, "noiseMultiplier": 1, "maxEpsilon": 8})
    instance.client("a", ONE, add_one)
    assert instance.process.wait(60) == 1 and "epsilon of 10.7" in instance.status()["message"]


def test_the_status_names_a_late_client_and_the_window_ends_without_it(instance):
    cohort, go_on = {"minUpdates": 3, "updateWindowSeconds": 6}, threading.Event()
    instance.start(4, 2, cohort=cohort | {"joinWindowSeconds": 120})
    counted = []

    def slow(task):
        assert go_on.wait(60)
        counted.append(add_one(task))

    for name in "abcd":
        instance.enroll(name)
    futures = [instance.client(name, ONE, add_one if name < "d" else slow) for name in "abcd"]
    until(
        lambda: (
            (instance.status().get("round"), instance.status().get("lateClients"))
            == ("update", ["d"])
        )
    )
    until(lambda: "iteration 1 of 2 from 3 updates" in instance.log())
    go_on.set()
    assert all(it["w"][0] == 2 for it in instance.finish(futures)) and counted == [False, True]


def test_bad_answers_are_refused_and_a_failed_iteration_keeps_the_model(instance):
    def answer(number, task):
        assert task.weights["w"][0] == 0
        for weights, metrics, words in [
            ({"w": np.full(3, np.nan)}, {}, '"w" has a value that is not finite'),
            ({"w": np.zeros(4)}, {}, r"has shape \[4\], and the model's has \[3\]"),
            ({"v": np.zeros(3)}, {}, 'has no tensor "v"'),
            (ONE, {"loss": np.inf}, 'the metric "loss" is inf'),
        ]:
            with pytest.raises(ValueError, match=words):
                task.submit(weights, 1, metrics)
        tries[number] += 1
        if tries[number] > 1 or number > 0:
            task.submit({"w": np.ones(3)}, int(tries[number] > 2))
            with pytest.raises(ValueError, match="has been answered"):
                task.submit(ONE)

    tries = [0, 0, 0]
    assert instance.start(3, 1).clients(3, ONE, answer)["w"][0] == 1
    assert (
        "and minUpdates is 3; missing: site0" in instance.log()
        and "reports 0 samples" in instance.log()
    )
    assert instance.status()["failedIterations"] == 2


def test_surplus_clients_wait_and_a_revoked_or_foreign_one_is_refused(instance, tmp_path_factory):
    from federation import Instance

    other = Instance(tmp_path_factory.mktemp("other")).start(3)
    instance.start(3, 6)
    theirs, ours = (json.loads(it.enroll("stranger").read_text()) for it in (other, instance))
    other.stop()
    for fields, error, words in [
        (["url"], ValueError, "another instance"),
        (["url", "servers"], shoal.Error, "not enrolled"),
    ]:
        (instance.folder / "foreign").write_text(
            json.dumps(theirs | {it: ours[it] for it in fields})
        )
        with pytest.raises(error, match=words):
            next(federated.connect(instance.folder / "foreign", ONE))
    instance.enroll("gone")
    instance.shoal("revoke fl --local --client gone")
    with pytest.raises(shoal.Error, match="gone has been revoked"):
        instance.client("gone", ONE, add_one).result(60)
    instance.process.send_signal(signal.SIGINT)
    instance.process.wait(60)
    with pytest.raises(shoal.Error, match="gone has been revoked"):
        instance.start(3, 6, ["--resume"]).client("gone", ONE, add_one).result(60)

    # Five have called before any task is answered, so all are owed the final model.
    gate, futures = threading.Event(), []
    for name in "abcde":
        futures.append(instance.client(name, ONE, lambda task: gate.wait(60) and add_one(task)))
    until(
        lambda: (instance.status().get("round"), instance.status().get("clients")) == ("update", 5)
    )
    gate.set()
    assert [it["w"][0] for it in instance.finish(futures)] == [6] * 5
    assert {it["updates"] for it in instance.export()[1]} == {3}


def test_an_instance_is_scaled_suspended_and_resumed_with_new_settings_and_exports_each_iteration(
    instance,
):
    seen, gate = [], threading.Semaphore(0)

    def answer(task):
        if task.kind == "evaluate":
            return task.report(2, {"size": task.weights["w"][0]})
        assert gate.acquire(timeout=100)
        if add_one(task):
            seen.append((task.iteration, task.config["mood"]))

    instance.start(3, 4, clientConfig={"mood": "calm"}, evaluation={"everyIterations": 2})
    futures = [instance.client(name, ONE, answer) for name in "abc"]
    until(lambda: instance.status().get("round") == "update")
    instance.shoal("scale fl --local --servers 3")
    until(lambda: instance.status()["replicas"] == 3)
    gate.release(3)
    until(lambda: instance.status()["iteration"] == 1)
    instance.shoal("suspend fl --local")
    until(lambda: instance.status()["phase"] == "Suspended")
    instance.process.send_signal(signal.SIGINT)
    instance.process.wait(60)
    instance.start(
        3,
        5,
        ["--resume"],
        servers=2,
        clientConfig={"mood": "new"},
        evaluation={"everyIterations": 2},
    )
    gate.release(99)
    assert instance.finish(futures)[0]["w"][0] == 5
    assert sorted(set(seen)) == [(1, "calm"), *((it, "new") for it in range(2, 6))]
    model, history = instance.export("--iteration 2")
    assert model["w"][0] == 2 and history[-1]["metrics"] == {"loss": 2, "eval_size": 2}
    assert [it["metrics"].get("eval_size") for it in instance.export()[1]] == [None, 2, None, 4, 5]


def test_the_owner_retrains_each_aggregate_of_a_model_that_came_from_a_file(instance):
    safetensors.numpy.save_file(
        {"w": np.full(3, 5, np.float32)}, instance.folder / "first.safetensors"
    )
    instance.start(3, 2, servers=2, hybrid={}, model={"uri": "first.safetensors"})
    owner = instance.client(
        "owner", None, lambda task: task.submit({"w": task.weights["w"] * 2.0}, metrics={"own": 7})
    )
    finals = instance.finish([owner, *(instance.client(name, ONE, add_one) for name in "abc")])
    assert [it["w"][0] for it in finals] == [26] * 4 and instance.status()["metrics"] == {
        "loss": 2,
        "own": 7,
    }


def outsider(path):
    for task in federated.connect(path, {"w": np.zeros(1_000_000, np.float32)}):
        if task.kind == "train":
            assert add_one(task)
    print("final", task.weights["w"][0])


@pytest.mark.parametrize("version", ["1", "2"])
def test_an_upload_through_a_proxy_that_cuts_it_and_then_loses_its_reply_counts_once(
    instance, version
):
    cuts = []

    class Tunnel(socketserver.StreamRequestHandler):
        rbufsize = 0

        def handle(self):
            method, place, _ = self.rfile.readline().decode().split()
            assert method == "CONNECT" and place == url.removeprefix("https://")
            while self.rfile.readline().strip():
                pass
            server, sent, number = (
                socket.create_connection(("127.0.0.1", int(place.split(":")[1]))),
                0,
                len(cuts),
            )
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")

            def answer():
                while (data := server.recv(1 << 16)) and not (number == 1 and sent > 4_000_000):
                    self.wfile.write(data)
                self.connection.shutdown(socket.SHUT_RDWR)

            in_background(answer)
            while (data := self.rfile.read(1 << 16)) and not (number == 0 and sent > 2_000_000):
                sent += len(data)
                server.sendall(data)
            cuts.append(sent)
            server.shutdown(socket.SHUT_RDWR)

    safetensors.numpy.save_file({"w": np.zeros(1_000_000, np.float32)}, instance.folder / "first")
    path = instance.start(2, 1, model={"uri": "first"}, **PLAIN).enroll("far")
    url = json.loads(path.read_text())["url"]
    near = instance.client(
        "near",
        None,
        lambda task: until(lambda: len(cuts) >= 2) and task.submit({"w": task.weights["w"] + 4}),
    )
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        proxy.daemon_threads = True
        in_background(proxy.serve_forever)
        instance.env |= {
            "HTTPS_PROXY": f"http://127.0.0.1:{proxy.server_address[1]}",
            "NO_PROXY": "",
            "SHOAL_HTTP": version,
        }
        output = instance.launch(instance.command(outsider, str(path))).stdout
        proxy.shutdown()
    assert "final 2.5" in output and instance.finish([near])[0]["w"][-1] == 2.5


def test_a_waiting_client_answers_ctrl_c(instance):
    command = instance.command(outsider, str(instance.start(3).enroll("a")))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as client:
        until(lambda: "1 of 3 clients have joined" in instance.status()["message"])
        client.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in client.stderr.read()
    until(lambda: "0 of 3 clients have joined" in instance.status()["message"])


def insider():
    for task in federated.connect(initial=ONE):
        marker = f"{os.environ['SHOAL_OUTPUT_DIR']}/killed"
        if task.iteration == 2 and os.environ["SHOAL_INDEX"] == "1" and not os.path.exists(marker):
            open(marker, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        task.kind == "final" or add_one(task)
    print("saved", task.weights["w"][0])


def test_clients_of_the_instances_own_are_replaced_and_a_broken_program_fails_it(instance):
    def clients(command):
        return {
            "replicas": 3,
            "template": {"spec": {"containers": [{"name": "main", "command": command}]}},
        }

    instance.start(3, clients=clients(instance.command(insider)))
    assert instance.process.wait(100) == 0 and instance.log().count("saved 3.0") == 3
    assert instance.status()["failedIterations"] == 1
    instance.start(3, clients=clients([sys.executable, "-c", "import numpy, nothing"]))
    assert (
        instance.process.wait(100) == 1
        and "No module named 'nothing'" in instance.status()["message"]
    )


def test_a_flower_client_runs_unchanged(instance):
    from flwr.client import NumPyClient

    class Site(NumPyClient):
        def get_parameters(self, config):
            return [np.full(2, place, np.float32) for place in range(12)]

        def fit(self, parameters, config):
            return (
                [it + config["step"] * config["server_round"] for it in parameters],
                5,
                {"site": "north"},
            )

        def evaluate(self, parameters, config):
            return float(parameters[11][0]), 2, {"accuracy": 0.5}

    instance.start(3, 2, clientConfig={"step": "2"}, evaluation={})
    paths = map(instance.enroll, "abc")
    finals = instance.finish(
        [in_background(lambda it=it: federated.run_flower(Site().to_client(), it)) for it in paths]
    )
    assert [it[0] for it in finals[0]] == list(range(6, 18))
    assert instance.status()["metrics"] == {"eval_loss": 17, "eval_accuracy": 0.5}
