"""How a recording spells the name of a tensor or a module, and the key of an input or a draw.

A name is `Model:path`. Model is the class of the top module, with `#2` and so on for later ones of that class.
"""

import re

MODEL = "Model"  # the one model, where the probes do not tell several apart
LOOSE = "loose"  # the model of parameters that belong to no module


def join(model: str, *path: str) -> str:
    return f"{model}:{'.'.join(part for part in path if part)}"


def model_of(name: str) -> str:
    return name.partition(":")[0]


def path_of(name: str) -> str:
    return name.partition(":")[2]


def module_of(name: str) -> str:
    """The name of the module that holds a tensor."""
    return join(model_of(name), path_of(name).rpartition(".")[0])


def dotted(name: str) -> str:
    """As a user would write it."""
    return name.replace(":", ".")


def numbered(class_name: str, ordinal: int) -> str:
    return class_name if ordinal == 1 else f"{class_name}#{ordinal}"


def class_of(model: str) -> str:
    return model.partition("#")[0]


def ordinal_of(model: str) -> int:
    return int(model.partition("#")[2] or 1)


def in_first_model(name: str) -> str:
    """The same path in the first model of its class, which is what a hand-made tower's tensor copies."""
    return join(class_of(model_of(name)), path_of(name))


def layer_of(name: str) -> str:
    """As `module_of`, for a path whose parts may be joined with slashes, as TensorFlow's are."""
    return join(model_of(name), re.sub(r"[./]?[^./]*$", "", path_of(name)))


def line_of(key: str) -> str:
    """A key, which names one input or draw in all runs, begins with its line and ends with its op."""
    return key.partition("|")[0]


def op_of(key: str) -> str:
    return key.rpartition("|")[2]
