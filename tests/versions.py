"""Builds an environment for each of several versions, and runs the tests that apply in it. It needs micromamba.

python tests/versions.py [NAME ...]
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
OF_TORCH = "commands faults sound_scripts faithful async_collectives towers watch watch_harmless replay".split()
OF_TENSORFLOW = "commands tensorflow tensorflow_watch".split()
# Parts of the names of tests whose own scripts need what an environment lacks. test_commands.py has FSDP2 for all.
LIBRARIES = [
    "Trainer",
    "Accelerate",
    "Fabric",
    "Lightning",
    "TensorDict",
    "keras_weights",
]
BEFORE_2_9 = ["FSDP2", "corrupt reduction", "gloos_limits"]
BEFORE_2_5 = [
    *BEFORE_2_9,
    "left padding",
    "packed RNN",
    "masks at random",
    "scaler",
    "loss scale",
    "float32[dtype1",
]
KERAS_3 = ["Keras 3's", "keras_3"]


class Environment(NamedTuple):
    from_conda: str
    from_pip: str
    files: list[str]
    left_out: list[str]


ENVIRONMENTS = {
    "torch-2.1": Environment("python=3.10 pytorch-cpu=2.1 numpy<2", "tensorboard", OF_TORCH, LIBRARIES + BEFORE_2_5),
    "torch-2.5": Environment("python=3.11 pytorch-cpu=2.5 numpy<2", "tensorboard", OF_TORCH, LIBRARIES + BEFORE_2_9),
    "torch-2.9": Environment("python=3.12 pytorch-cpu=2.9 numpy", "tensorboard", OF_TORCH, LIBRARIES),
    "torch-2.14": Environment("python=3.13 pytorch-cpu=2.14 numpy", "tensorboard", OF_TORCH, LIBRARIES),
    "tensorflow-2.15": Environment("python=3.10", "tensorflow-cpu==2.15.*", OF_TENSORFLOW, KERAS_3),
    "tensorflow-2.19": Environment("python=3.12", "tensorflow-cpu==2.19.* tf-keras==2.19.*", OF_TENSORFLOW, []),
}


def build(folder, environment):
    """Returns its Python. Installing samestep must move no package that the framework brought."""
    python = folder / "bin" / "python"

    def pip(*words):
        return subprocess.run([python, "-m", "pip", *words], check=True, stdout=subprocess.PIPE, text=True).stdout

    if not (folder / "complete").exists():
        create = ["micromamba", "create", "-q", "-y", "-p", folder, "-c", "conda-forge", "pip"]
        subprocess.run([*create, *environment.from_conda.split()], check=True)
        pip("install", "-q", *environment.from_pip.split())
        before = set(pip("list", "--format=freeze").splitlines())
        pip("install", "-q", "-e", ROOT)
        if moved := before - set(pip("list", "--format=freeze").splitlines()):
            sys.exit(f"installing samestep moved {', '.join(sorted(moved))}")
        pip("install", "-q", "pytest", "pytest-xdist")
        (folder / "complete").touch()
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(ENVIRONMENTS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / ".versions", help="where the environments are kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ENVIRONMENTS):
        parser.error(f"there is no environment {unknown.pop()}")
    failed = []
    for name in arguments.names or ENVIRONMENTS:
        print(f"== {name}", flush=True)
        environment = ENVIRONMENTS[name]
        python = build(arguments.folder.resolve() / name, environment)
        options = [
            "-q",
            "-n",
            "2",
            "-m",
            "versions or not slow",
            *(f"--without={part}" for part in environment.left_out),
        ]
        files = [f"tests/test_{file}.py" for file in environment.files]
        if subprocess.run([python, "-m", "pytest", *options, *files], cwd=ROOT).returncode:
            failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
