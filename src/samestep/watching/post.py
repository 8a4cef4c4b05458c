"""Carries messages between the ranks and rank 0, through a store such as torch.distributed's.

Counters tell what is there, since an older store cannot be asked for a key without waiting for it.
"""

import random
import time
from collections.abc import Iterator
from typing import Any

from samestep.watching import messages
from samestep.watching.messages import Orders, Status

MIN_BEAT_SECONDS = 0.5  # between rounds of talk: rare enough to cost the job nothing
BEAT_SECONDS_PER_RANK = 0.01  # so that rank 0's work stays a small share of a beat, however many ranks there are
MAX_UNREAD = 64  # messages that a rank leaves in the store before it waits for rank 0
VOTE_POLL_SECONDS = 0.005
NUM_NAMES = 1000  # for runs that begin in the same second


def beat_seconds(world_size: int) -> float:
    return max(MIN_BEAT_SECONDS, BEAT_SECONDS_PER_RANK * world_size)


class Post:
    """A store may outlive a restart, and machines count restarts differently. So rank 0 names each attempt."""

    def __init__(self, store: Any, rank: int, world_size: int) -> None:
        self._store = store
        self._rank = rank
        self._world_size = world_size
        self._ticket = store.add("tickets", 1)
        self.attempt = (
            0 if rank else int(time.strftime("%y%m%d%H%M%S")) * NUM_NAMES + random.SystemRandom().randrange(NUM_NAMES)
        )
        self._num_welcomed = 0
        self._orders = Orders()
        self._num_orders = 0
        self._num_sent = 0
        self._num_known_read = 0
        self._num_read = [0] * world_size

    def is_connected(self) -> bool:
        store = self._store
        if not self.attempt:
            self.attempt = store.add(f"welcome/{self._ticket}", 0)
        elif self._rank == 0 and not all(self._num_read[1:]):
            num_tickets = store.add("tickets", 0)
            for ticket in range(self._num_welcomed + 1, num_tickets + 1):
                store.set(f"welcome/{ticket}", str(self.attempt))
            self._num_welcomed = num_tickets
        return bool(self.attempt)

    @property
    def awaits_a_rank(self) -> bool:
        return not self.attempt or (self._rank == 0 and not all(self._num_read[1:]))

    def _add(self, key: str, amount: int = 0) -> int:
        return self._store.add(f"{self.attempt}/{key}", amount)

    def orders(self) -> Orders:
        if self._rank and (count := self._add("num-orders")) != self._num_orders:
            self._num_orders = count
            self._orders = messages.decode(self._store.get(f"{self.attempt}/orders"))
        return self._orders

    def give(self, orders: Orders) -> None:
        if orders != self._orders:
            self._orders = orders
            self._store.set(f"{self.attempt}/orders", messages.encode(orders))
            self._add("num-orders", 1)

    def has_room(self) -> bool:
        if self._num_sent - self._num_known_read >= MAX_UNREAD:
            self._num_known_read = self._add(f"num-read/{self._rank}")
        return self._num_sent - self._num_known_read < MAX_UNREAD

    def send(self, status: Status) -> None:
        self._store.set(f"{self.attempt}/{self._rank}/{self._num_sent}", messages.encode(status))
        self._num_sent = self._add(f"num-sent/{self._rank}", 1)

    def collect(self) -> Iterator[tuple[int, Status]]:
        """From the other ranks."""
        for rank in range(1, self._world_size):
            for number in range(self._num_read[rank], self._add(f"num-sent/{rank}")):
                key = f"{self.attempt}/{rank}/{number}"
                yield rank, messages.decode(self._store.get(key))
                self._store.delete_key(key)
                self._num_read[rank] += 1
                if self._num_read[rank] % (MAX_UNREAD // 2) == 0:
                    self._add(f"num-read/{rank}", MAX_UNREAD // 2)

    def all_arrive(self, place: str, seconds: float) -> bool:
        """Whether every rank gets to this call in time. The first rank to know decides for all."""
        deadline = time.monotonic() + seconds
        count = self._add(f"arrived/{place}", 1)
        while count < self._world_size and time.monotonic() < deadline:
            time.sleep(VOTE_POLL_SECONDS)
            count = self._add(f"arrived/{place}")
        answer = "yes" if count >= self._world_size else "no"
        return self._store.compare_set(f"{self.attempt}/verdict/{place}", "", answer) == b"yes"
