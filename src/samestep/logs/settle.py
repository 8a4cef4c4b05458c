"""Logs cannot prove a cause, so each finding names the likely ones and the command that would settle it."""

LATE_STEP = 12  # after this, a check of the first steps may end before the trouble begins
STEPS_BEFORE = 2  # the suggested check starts this much ahead of the trouble


def settle(*causes: str, step: int | None = None) -> str:
    likely = f"{', '.join(causes[:-1])} and {causes[-1]}"
    advice = f"the likely causes are {likely}. To settle it, run `samestep check YOUR_COMMAND`"
    if step and step > LATE_STEP:
        advice += f", with `--from-step {step - STEPS_BEFORE}` if the first steps are in order"
    return advice
