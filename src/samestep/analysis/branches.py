"""Finds the call that some ranks made and others left out, on the way to collectives that do not match."""

import difflib
from dataclasses import dataclass

from samestep.analysis.collectives import Mismatch
from samestep.analysis.user_code import UserCode
from samestep.recording.events import Collective, ModuleCall, Site
from samestep.recording.reader import Process, Recording

Call = tuple[str, Site | None]  # a module, a collective or the backward pass, and the line that called it


@dataclass(frozen=True)
class Skipped:
    what: str
    site: Site | None
    branch: Site | None
    made_by: int
    skipped_by: int


def skipped_call(ranks: Recording, mismatch: Mismatch, blamed: int, code: UserCode) -> Skipped | None:
    other = next((rank for rank, call in mismatch.calls.items() if rank != blamed and call), None)
    if other is None or mismatch.calls[blamed] is None:
        return None
    one, two = (_calls(ranks.ranks[rank], mismatch.calls[rank]) for rank in (blamed, other))
    changes = difflib.SequenceMatcher(None, one, two, autojunk=False).get_opcodes()
    # The latest first: what one rank did alone earlier, such as an evaluation, needed no collective.
    for kind, start, end, other_start, other_end in reversed(changes):
        candidates = [(call, blamed, other) for call in one[start:end][:1]]
        candidates += [(call, other, blamed) for call in two[other_start:other_end][:1]]
        found = [Skipped(*call, code.branch_before(call[1]), *who) for call, *who in candidates if kind != "equal"]
        if guarded := [entry for entry in found if entry.branch]:
            # Of two, the one that a branch encloses more tightly.
            return min(
                guarded, key=lambda entry: entry.site.line - entry.branch.line if entry.site and entry.branch else 0
            )
    return None


def _calls(process: Process, last: Collective | None) -> list[Call]:
    """What a rank called in the step of its last collective, up to that one."""
    known = {call.number: (call.module, call.site) for call in process.of(ModuleCall)}
    found: list[Call] = []
    for collective in process.of(Collective, last.step) if last else []:
        found += [known[number] for number in collective.path]
        # A wrapper's own collectives have the line of the call that set them off.
        if not collective.in_backward and (not found or found[-1][1] != collective.site):
            found.append((collective.kind, collective.site))
        if collective is last:
            break
    return found
