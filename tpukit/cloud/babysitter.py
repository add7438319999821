"""The detached process on this machine that sees one job through, whatever the notebook does."""

import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from tpukit.cloud import starting
from tpukit.cloud.crew import Crew
from tpukit.cloud.ledger import Entry
from tpukit.cloud.pace import SECONDS
from tpukit.cloud.sites import site_of
from tpukit.cloud.verdicts import Lost
from tpukit.display import format_count
from tpukit.errors import Error

_MOST_EVENTS = 500


class Halt(BaseException):
    """A stop or a limit. A timer raises it, so that it also ends an install or a long wait."""


class Babysitter:
    def __init__(self, entry: Entry) -> None:
        self.entry, self.spec, self.state = entry, entry.spec, entry.state()
        self.variables = entry.private()["variables"]
        self.site = site_of(entry, self.state, self.say)
        self.crew: Crew | None = None
        self._next_halt = 0.0

    def say(self, news: str, status: str | None = None) -> None:
        self.state.status = status or self.state.status
        self.state.events = [*self.state.events, (time.time(), self._hide(news))][-_MOST_EVENTS:]
        self.entry.save(self.state)

    def _hide(self, text: str) -> str:
        for secret in starting.secrets_among(self.variables):
            text = text.replace(secret, "[hidden]")
        return text

    def see_through(self) -> None:
        state = self.state
        if state.ending is None:  # Otherwise an earlier babysitter got this far.
            state.ending, error = self._outcome()
            state.error = error and self._hide(error)
            state.status = "ending"
            self.entry.save(state)
        if self.crew is None and state.attempt and "running" in state.conditions:
            with suppress(Error):  # This babysitter was started only to end it.
                self.crew = Crew(self.site, self.site.links())
        self._dismiss_crew()
        state.left = self.site.release()
        state.bill(False)
        state.ended = time.time()
        for name in ("private.json", "call.tar", "files.tar"):
            (self.entry.folder / name).unlink(missing_ok=True)
        self.say(f"{state.ending.capitalize()}.", state.ending)

    def _outcome(self) -> tuple[str, str | None]:
        try:
            try:
                signal.signal(signal.SIGALRM, self._check_limits)
                self._check_limits()
                signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
                return self._run_with_restarts()
            finally:
                signal.signal(signal.SIGALRM, signal.SIG_IGN)
        except Halt as halt:
            if self.crew is None and self.spec["restarts"] is not None:
                time.sleep(SECONDS["api"])  # A request that was cut off may still arrive.
            return "stopped", str(halt)
        except Error as error:
            return "failed", "\n".join([str(error), *getattr(error, "__notes__", ())])
        except Exception:
            return "failed", f"Its babysitter failed:\n\n{traceback.format_exc()}"

    def _check_limits(self, *_: object) -> None:
        hours, usd = self.spec["max_hours"], self.spec["max_usd"]
        if (self.entry.folder / "stop").exists():
            reason = "It was stopped on request."
        elif hours is not None and self.state.elapsed_seconds >= 3600 * hours:
            reason = f"It reached max_hours={hours:g}."
        elif usd is not None and (self.state.cost_usd or 0) >= usd:
            reason = f"It reached max_usd={usd:g}."
        else:
            return
        if time.monotonic() >= self._next_halt:  # Again, in case a library swallows it.
            self._next_halt = time.monotonic() + 10
            raise Halt(reason)

    def _run_with_restarts(self) -> tuple[str, str | None]:
        state, allowed = self.state, self.spec["restarts"]
        while True:
            try:
                self._attempt()
                return "finished", None
            except Lost as lost:
                state.preemptions += 1
                if state.restarts >= (allowed or 0):
                    if allowed is None:
                        return "preempted", f"{lost} Launch it again, or with restarts=."
                    self._dismiss_crew()
                    self.site.recover(lost)
                    return "preempted", f"{lost} No restart is left of restarts={allowed}."
                state.restarts += 1
                self.say(f"{lost} Restart {state.restarts} of {allowed}.", "restarting")
                self._dismiss_crew()
                state.attempt, state.folders = None, []
                self.site.recover(lost)

    def _attempt(self) -> None:
        self.site.acquire()
        links = self.site.links()
        self.crew = crew = Crew(self.site, links)
        if self.state.attempt is None:
            self.state.hosts = [link.name for link in links]
            self.state.conditions = ["starting"] * len(links)
            for link in links if self.state.restarts else ():
                with self.entry.log(link.index).open("a") as log:
                    log.write(f"\n--- Restart {self.state.restarts} ---\n")
            try:
                starting.start(crew, self.variables)
            except Error:
                self.site.check()  # A TPU can be preempted while it is being set up.
                raise
        self.state.conditions = ["running"] * len(links)
        self.say(f"Running on {format_count(len(links), 'host')}.", "running")
        crew.follow()

    def _dismiss_crew(self) -> None:
        if (crew := self.crew) is not None:
            if self.state.folders and not crew.ended:
                crew.end(SECONDS["save"])
            crew.close()
            self.crew = None


def main() -> None:
    entry = Entry(Path(sys.argv[-1]))
    SECONDS.update(entry.spec["pace"])
    Babysitter(entry).see_through()
