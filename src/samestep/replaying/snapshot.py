"""A snapshot as this machine can run it: its command, its folder, and a part for each rank."""

import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from samestep.launch.command import Command, search_path
from samestep.recording import snapshot_folder
from samestep.recording.plan import Plan
from samestep.recording.snapshot_folder import NON_FINITE, STATE_FILE, STEP_FILE, Part

MAX_RANKS = 8  # more would not fit on one machine. Sharded weights need them all
OF_DRIFT = ("state-not-synced", "gradient-not-synced")


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    parts: list[Part]  # for each rank of the replay

    @staticmethod
    def open(folder: Path) -> "Snapshot":
        found = snapshot_folder.read(folder)
        first = found[0]
        num_ranks = first.world_size if first.sharded else min(first.world_size, MAX_RANKS)
        wanted = sorted(found, key=lambda part: (STATE_FILE not in part.files, not _made_it(part)))[:num_ranks]
        placed = {part.rank: part for part in wanted if part.rank < num_ranks}
        spare = [part for part in wanted if part.rank >= num_ranks]
        parts = [placed.get(rank) or (spare.pop(0) if spare else wanted[0]) for rank in range(num_ranks)]
        for part in wanted:
            snapshot_folder.require_whole(folder, part)
        return Snapshot(folder.resolve(), parts)

    @property
    def first(self) -> Part:
        return self.parts[0]

    @property
    def is_own(self) -> bool:
        return all(snapshot_folder.is_own(self.folder, part) for part in self.parts)

    @property
    def has_every_rank(self) -> bool:
        return [part.rank for part in self.parts] == list(range(self.first.world_size))

    @property
    def has_every_shard(self) -> bool:
        return self.has_every_rank and all(STATE_FILE in part.files for part in self.parts)

    def working_folder(self) -> Path:
        """This one if the recorded one is not there, or if the script is here too, as in a copy of the project."""
        recorded = Path(self.first.working_folder)
        scripts = [word for word in self._words() if word.endswith(".py") and not os.path.isabs(word)]
        is_here = bool(scripts) and os.path.isfile(scripts[0])
        return Path.cwd() if is_here or not recorded.is_dir() else recorded

    def _words(self) -> list[str]:
        return [word.removeprefix(os.path.join(self.first.working_folder, "")) for word in self.first.command]

    def command(self) -> Command:
        """Another machine has its Python elsewhere."""
        program, *rest = self._words()
        if program != self.first.command[0]:
            program = os.path.join(os.curdir, program)
        if not shutil.which(program, path=search_path()):
            program = os.path.basename(program)
        return Command((program, *rest))

    def edited_files(self) -> list[str]:
        sources = self.first.sources
        return [
            name
            for name in sources
            if os.path.isfile(name) and snapshot_folder.file_digest(Path(name)) != sources[name]
        ]

    def plan(self, base: Plan) -> Plan:
        """Replicas that had drifted start from the first one's weights, to show whether they part again."""
        with_state = next(part for part in self.parts if STATE_FILE in part.files)
        keeps_own = self.first.cause in (NON_FINITE, "hyperparameter-differs") or self.first.sharded
        states = [part if keeps_own and STATE_FILE in part.files else with_state for part in self.parts]
        return replace(
            base,
            world_size=len(self.parts),
            steps=2 if self.first.cause in OF_DRIFT else 1,  # the next one shows whether replicas stay apart
            from_step=self.first.first_step,
            shorten=False,
            precision="autocast",
            snapshot_steps=tuple(str(part.folder_in(self.folder) / STEP_FILE) for part in self.parts),
            snapshot_states=tuple(str(part.folder_in(self.folder) / STATE_FILE) for part in states),
            snapshot_optimizer=self.first.optimizer,
            snapshot_stand_ins=tuple(rank for rank, part in enumerate(self.parts) if part.rank != rank),
        )


def _made_it(part: Part) -> bool:
    return any(loss in ("nan", "inf", "-inf") for loss in part.losses)
