"""Finds the call that some ranks made and others left out, on the way to collectives that do not match."""

import difflib
from dataclasses import dataclass

from samestep.analysis.collectives import Mismatch
from samestep.analysis.user_code import UserCode
from samestep.recording.events import Collective, ModuleCall, Site
from samestep.recording.reader import Process, Recording

Call = tuple[str, Site | None]  # a module, a collective or the backward pass, and the line that called it


@dataclass(frozen=True)
class SkippedCall:
    what: str
    site: Site
    branch: Site
    made_by: int
    skipped_by: int


def skipped_call(ranks: Recording, mismatch: Mismatch, blamed: int, code: UserCode) -> SkippedCall | None:
    other = next((rank for rank, call in mismatch.calls.items() if rank != blamed and call), None)
    if other is None or mismatch.calls[blamed] is None:
        return None
    one, two = (_calls(ranks.ranks[rank], mismatch.calls[rank]) for rank in (blamed, other))
    changes = difflib.SequenceMatcher(None, one, two, autojunk=False).get_opcodes()
    # The latest first: what one rank did alone earlier, such as an evaluation, needed no collective.
    for kind, start, end, other_start, other_end in reversed(changes):
        if kind == "equal":
            continue
        found = _behind_a_branch(one[start:end], code, blamed, other)
        found += _behind_a_branch(two[other_start:other_end], code, other, blamed)
        if found:
            return min(found, key=lambda entry: entry.site.line - entry.branch.line)  # the one enclosed more tightly
    return None


def _behind_a_branch(calls: list[Call], code: UserCode, made_by: int, skipped_by: int) -> list[SkippedCall]:
    """The first of these calls, if an `if` decides whether it is made."""
    for what, site in calls[:1]:
        if site and (branch := code.branch_before(site)):
            return [SkippedCall(what, site, branch, made_by, skipped_by)]
    return []


def _calls(process: Process, last: Collective | None) -> list[Call]:
    """What a rank called in the step of its last collective, up to that one."""
    if last is None:
        return []
    known = {call.number: (call.module, call.site) for call in process.of(ModuleCall)}
    found: list[Call] = []
    for collective in process.of(Collective, last.step):
        found += [known[number] for number in collective.path]
        # A wrapper's own collectives have the line of the call that set them off.
        if not collective.in_backward and (not found or found[-1][1] != collective.site):
            found.append((collective.kind, collective.site))
        if collective is last:
            break
    return found
