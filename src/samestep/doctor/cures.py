"""The settings that may get NCCL to work, and what came of trying them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workaround:
    settings: dict[str, str]
    meaning: str  # if it cures the fault

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings.items())


# Each turns off one more of NCCL's transports, as its user guide describes them.
WORKAROUNDS = (
    Workaround({"NCCL_P2P_DISABLE": "1"}, "direct copies between the GPUs are at fault"),
    Workaround({"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, "shared host memory is at fault too"),
    Workaround({"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_IB_DISABLE": "1"}, "only IP sockets work"),
)


@dataclass(frozen=True)
class Cure:
    """The search for a workaround, after NCCL failed."""

    searched: bool
    found: Workaround | None = None

    @property
    def advice(self) -> str:
        if self.found:
            return (
                f"{self.found} cures it, so {self.found.meaning}. "
                "It costs speed, so remove it once the machine is mended"
            )
        if self.searched:
            return "no workaround cures it: run it again with NCCL_DEBUG=INFO, and check the driver"
        return f"run it again with {WORKAROUNDS[0]}, then with NCCL_IB_DISABLE=1, and check NCCL_SOCKET_IFNAME"
