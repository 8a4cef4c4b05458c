"""All that one visit of the doctor learned, through every framework."""

from collections import defaultdict
from dataclasses import dataclass

from samestep.doctor.cures import Cure
from samestep.doctor.messages import Attempt, Bandwidth, Done, Kind, Survey, Trying
from samestep.doctor.stages import Transcript

TRANSPORT = ("collective", "copy", "join")  # anything else that takes too long may only be slow


@dataclass(frozen=True)
class Visit:
    transcripts: dict[str, Transcript]  # by framework
    cure: Cure | None = None  # None if NCCL did not fail
    across_machines: bool = False

    @property
    def not_started(self) -> list[str]:
        """Frameworks."""
        return [name for name, transcript in self.transcripts.items() if not transcript.of(Survey)]

    @property
    def _merged(self) -> Transcript:
        started = [transcript for transcript in self.transcripts.values() if transcript.of(Survey)]
        return Transcript(
            [message for transcript in started for message in transcript.messages],
            [trying for transcript in started for trying in transcript.stuck],
            [trying for transcript in started for trying in transcript.crashed],
        )

    @property
    def output(self) -> str:
        """Of the first framework that crashed or did not start."""
        troubled = (own for own in self.transcripts.values() if own.crashed or not own.of(Survey))
        return next((transcript.output for transcript in troubled), "")

    @property
    def machines(self) -> dict[int, dict[str, str]]:
        """By rank, this process's first."""
        found: dict[int, dict[str, str]] = {}
        for survey in self._merged.of(Survey):
            found.setdefault(survey.rank, {}).update(survey.machine)
        return found

    @property
    def machine(self) -> dict[str, str]:
        return next(iter(self.machines.values()), {})

    @property
    def num_gpus(self) -> int:
        return max((survey.num_gpus for survey in self._merged.of(Survey)), default=0)

    @property
    def bandwidth(self) -> Bandwidth | None:
        return next(iter(self._merged.of(Bandwidth)), None)

    @property
    def failures(self) -> dict[Attempt, list[Done]]:
        found = defaultdict(list)
        for done in self._merged.failures:
            found[done.trial].append(done)
        return dict(found)

    @property
    def hung(self) -> list[Trying]:
        return [trying for trying in self._merged.stuck if trying.trial.kind in TRANSPORT]

    @property
    def crashed(self) -> list[Trying]:
        """With the ops and copies that were begun and not done. Of another machine's worker, only messages arrive."""
        merged = self._merged
        accounted_for = {(done.rank, done.trial) for done in merged.of(Done)}
        accounted_for |= {(trying.rank, trying.trial) for trying in self.hung}
        begun = [trying for trying in merged.of(Trying) if trying.trial.kind in ("op", "copy")]
        return merged.crashed + [trying for trying in begun if (trying.rank, trying.trial) not in accounted_for]

    def done(self, kind: Kind) -> list[Done]:
        return [done for done in self._merged.of(Done) if done.trial.kind == kind]

    def tested(self, kind: Kind) -> dict[str, set[str]]:
        """The names of the tests that could be run, by where."""
        found = defaultdict(set)
        for done in self.done(kind):
            if done.ran:
                found[done.trial.where].add(done.trial.name)
        return dict(found)
