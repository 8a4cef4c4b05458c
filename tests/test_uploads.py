"""No tracker's or hub's client sends anything under a check. Those that are not installed are skipped.

Each runs in a network of its own, against a server on its loopback.
"""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import pytest

OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
PRELUDE = """
import os, socket, sys, threading

def sent(*where):
    os.write(1, f"SENT to {where}\\n".encode())
    os._exit(0)

def note_look_up(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost", socket.gethostname()):
        sent(arguments[0])

sys.addaudithook(note_look_up)
server = socket.create_server(("127.0.0.1", 0))
threading.Thread(target=lambda: sent(server.accept()[0].recv(60)), daemon=True).start()
URL = f"http://127.0.0.1:{server.getsockname()[1]}"
"""
CLIENTS = {
    "huggingface_hub": """
        from huggingface_hub import CommitOperationAdd, HfApi
        api, addition = HfApi(URL, token="t"), CommitOperationAdd("w", b"weights")
        api.preupload_lfs_files("me/model", [addition])
        api.create_commit(api.create_repo("me/model").repo_id, [addition], commit_message="m")
        api.super_squash_history("me/model")
    """,
    "mlflow": """
        import mlflow
        client = mlflow.MlflowClient(URL)
        run = client.create_run(client.create_experiment("x", artifact_location=URL)).info.run_id
        client.log_text(run, "text", "a.txt")
        os.environ["MLFLOW_TRACKING_URI"] = URL
        mlflow.log_metric("loss", 0.5, run_id=run)
        assert client.get_run(run).data.metrics == {"loss": 0.5}
    """,
    "comet_ml": """
        os.environ["COMET_URL_OVERRIDE"] = URL + "/clientlib/"
        import comet_ml
        comet_ml.Experiment(api_key="key").log_metric("loss", 0.5)
        comet_ml.start(api_key="key", online=True, mode="create").log_metric("loss", 0.5)
    """,
    "trackio": """
        os.environ["HF_ENDPOINT"] = URL
        import trackio
        trackio.init("x", server_url=URL + "?write_token=t", webhook_url=URL)
        trackio.log({"loss": 0.5})
        trackio.alert("NaN", webhook_url=URL)
        trackio.finish()
    """,
    "wandb": """
        os.environ["WANDB_BASE_URL"] = URL
        import wandb
        wandb.login(key="k" * 40, verify=True)
        wandb.init(mode="online").log({"loss": 0.5})
    """,
    "swanlab": """
        import swanlab
        swanlab.login(api_key="k" * 21, host=URL)
        swanlab.init(mode="cloud").log({"loss": 0.5})
    """,
    "neptune": """
        import base64, json, neptune
        token = base64.b64encode(json.dumps({"api_address": URL, "api_url": URL, "api_key": "k"}).encode()).decode()
        neptune.init_run(project="me/x", api_token=token, mode="sync")["loss"].append(0.5)
    """,
    "clearml": """
        os.environ.update(CLEARML_API_HOST=URL, CLEARML_API_ACCESS_KEY="k", CLEARML_API_SECRET_KEY="s")
        import clearml
        clearml.Task.init("x", "y").get_logger().report_scalar("loss", "train", 0.5, 1)
    """,
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_that_would_send_works_and_sends_nothing(client, monkeypatch, workspace):
    if not find_spec(client):
        pytest.skip(f"{client} is not installed")
    if subprocess.run([*OWN_NETWORK, "true"]).returncode:
        pytest.skip("no network namespace can be made")
    monkeypatch.delenv("HF_HUB_OFFLINE")
    for name in ("HOME", "HF_HOME"):
        monkeypatch.setenv(name, str(workspace))
    Path("job.py").write_text(PRELUDE + dedent(CLIENTS[client]) + "print('all', 'done')")

    def output(*words):
        argv = [*OWN_NETWORK, sys.executable, *words, "job.py"]
        return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=200).stdout

    checked = output("-m", "samestep", "check", "python")
    assert "all done" in checked and "SENT" not in checked, checked
    assert "SENT" in output()
