"""Where a job runs: local processes, hosts, or a TPU that can be made again."""

import sys
import time
from collections.abc import Callable

from tpukit.cloud.api import Refusal
from tpukit.cloud.hosts import Hosts
from tpukit.cloud.ledger import Entry, State
from tpukit.cloud.link import BOOTSTRAP, Link
from tpukit.cloud.pace import SECONDS
from tpukit.cloud.station import PACKAGE, Station
from tpukit.cloud.status import CHANGING, DEAD, delete_line
from tpukit.cloud.tpu import TPU
from tpukit.cloud.verdicts import Lost
from tpukit.errors import Error

_CAPACITY_SECONDS = 7 * 24 * 3600  # `max_hours` is the limit that users set.
_PATIENT_TRIES = 12  # About ten minutes: nobody is there to try again after an outage.


class Site:
    """Machines that tpukit can neither make nor delete. After a loss, it waits for them."""

    rehearsal = False

    def __init__(self, entry: Entry, state: State, say: Callable[[str], None]) -> None:
        self.entry, self.state, self.say = entry, state, say

    def acquire(self) -> None:
        """See that the machines exist."""

    def links(self) -> list[Link]:
        self.hosts = self._find_hosts()
        return self.hosts._links()

    def _find_hosts(self) -> Hosts:
        hosts = Hosts(**self.entry.spec["on"]["hosts"])
        hosts._boot_seconds = SECONDS["silence"] if self.state.restarts else 0
        return hosts

    def reach(self, link: Link) -> Station:
        return self.hosts._reach(link)

    def check(self, seconds: float = 0) -> bool:
        """Raise if the machines are known to be gone, within this time. False if unknown."""
        return True

    def recover(self, lost: Lost) -> None:
        """Clear away what a loss has left."""

    def release(self) -> str | None:
        """Clean up at the end, and say what is left."""
        hosts = zip(self.state.hosts, self.state.conditions, strict=True)
        silent = ", ".join(name for name, condition in hosts if condition == "unreachable")
        return (
            f"The job may still be running on {silent}, which did not answer." if silent else None
        )


class Rehearsal(Site):
    rehearsal = True

    def links(self) -> list[Link]:
        command = [sys.executable, "-I", "-S", "-c", BOOTSTRAP]
        return [Link(index, "local", command) for index in range(self.entry.spec["on"]["local"])]

    def reach(self, link: Link) -> Station:
        state, work = str(self.entry.folder), self.entry.spec["folder"]
        library = str(PACKAGE.parent)
        return Station(link, state, work, "127.0.0.1", sys.executable, False, library)


class TpuSite(Site):
    """With `restarts=`, the job makes the TPU when it is missing, and deletes what it made."""

    def __init__(self, entry: Entry, state: State, say: Callable[[str], None]) -> None:
        super().__init__(entry, state, say)
        self.tpu = TPU(**entry.spec["on"]["tpu"])
        # The same from any machine, so that a launch that attaches also cleans up.
        self.tpu._owner, self.tpu._say = f"job-{entry.spec['fingerprint'][:24]}", say
        self.babysits = entry.spec["restarts"] is not None

    def acquire(self) -> None:
        self.tpu._api.tries = _PATIENT_TRIES
        if self.state.attempt is not None:  # A new babysitter, for a job that is under way.
            self.check()
        elif self.babysits:
            self.state.bill(False)
            self._make_room()
            self.tpu.create(timeout_seconds=_CAPACITY_SECONDS)
        self.tpu.wait(timeout_seconds=_CAPACITY_SECONDS)
        self.state.bill(True)

    def _find_hosts(self) -> Hosts:
        return self.tpu.hosts

    def _make_room(self) -> None:
        while (status := self.tpu.status()).state == "deleting":
            time.sleep(SECONDS["api"])
        if status.state in DEAD:
            self.say(f"Deleting {status.name}, which is {status.state}.")
            self.tpu._provisioner.delete(status)

    def check(self, seconds: float = 0) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            try:
                self.tpu._api.tries = 2  # The logs wait meanwhile.
                status = self.tpu.status()
            except Refusal:
                return False
            finally:
                self.tpu._api.tries = _PATIENT_TRIES
            if status.state in (*DEAD, *CHANGING):
                raise Lost(f"{status.name} is {status.state}.")
            if status.state not in ("ready", "unknown"):
                gone = "was deleted" if status.state == "absent" else f"is {status.state}"
                raise Error(f"{status.name} {gone}, not by this job, which so ends too.")
            if time.monotonic() >= deadline:
                return True
            time.sleep(min(SECONDS["api"], seconds))

    def recover(self, lost: Lost) -> None:
        """A notice comes before the API shows anything, and some notices pass."""
        try:
            self.check(0 if lost.silent else SECONDS["settle"])
            if not lost.silent:
                self.say(f"{self.tpu.name} is still ready, so it is used again.")
                return
        except Lost:
            pass
        self.state.bill(False)
        self.say(f"Deleting {self.tpu.name}.")
        self.tpu._provisioner.delete(self.tpu._existing())

    def release(self) -> str | None:
        try:
            if self.babysits:
                self.tpu._provisioner.discard()
                if self.tpu.status().state in DEAD:
                    self._make_room()
            if (status := self.tpu.status()).state == "absent":
                return None
        except Error as error:
            order = self.tpu._order
            how = delete_line(order.name, order.zones, order.project)
            said = str(error) if "tpukit tpu delete" in str(error) else f"{error} {how}"
            return f"{order.name} may be left, and billed. {said}"
        cost = "is billed" if status.state == "ready" else "holds quota"
        return f"{status.name} is {status.state}, and {cost}. {status.how_to_delete}"


def site_of(entry: Entry, state: State, say: Callable[[str], None]) -> Site:
    kinds: dict[str, type[Site]] = {"local": Rehearsal, "hosts": Site, "tpu": TpuSite}
    (kind,) = entry.spec["on"]
    return kinds[kind](entry, state, say)
