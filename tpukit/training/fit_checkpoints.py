"""What `fit` puts in a checkpoint, and how it goes on from one."""

import math
from typing import TYPE_CHECKING

from tpukit.data import fingerprints
from tpukit.errors import warn
from tpukit.storage.checkpoints import Checkpoint
from tpukit.storage.snapshots import to_host
from tpukit.training import course, matching
from tpukit.training.stored_model import load

if TYPE_CHECKING:
    from tpukit.training.run import Run
    from tpukit.training.saver import Capture
    from tpukit.training.trainer import Trainer


def capture(trainer: "Trainer", run: "Run") -> "Capture":
    from tpukit.training.saver import Capture

    groups = {"state": to_host(trainer.engine.arrays(), run._peers.host)}
    facts = trainer.facts | {"validated_step": trainer.validated_step, "contest": None}
    if (contest := trainer.contest) is not None:
        facts["best_step"] = contest.best_step
        facts["contest"] = {
            "monitor": contest.rule.monitor,
            "sign": contest.rule._sign(),
            "best_score": contest.best_score if math.isfinite(contest.best_score) else None,
            "misses": contest.misses,
        }
        # In each checkpoint, so that no one file's loss spoils them all.
        if trainer.best is not None and contest.best_step != run.step:
            groups["best"] = trainer.best
    return Capture(groups, trainer.blocks.feed.position(run.step), facts)


def resume(trainer: "Trainer", run: "Run", checkpoint: Checkpoint) -> None:
    facts, engine = checkpoint.facts, trainer.engine
    if facts["loop"] != "fit":
        raise matching.mismatch(checkpoint, "is from a loop of your own, and this is tk.fit")
    matching.check_settings(checkpoint, run.settings)
    matching.check_data(checkpoint, trainer.facts["data"])
    names = list(matching.shared_arrays(checkpoint, engine.arrays()))
    trainer.blocks.feed.restore(checkpoint.position(run._peers.host))
    _resume_contest(trainer, checkpoint)
    matching.warn_of_changes(checkpoint, run.settings)
    if facts["settings"].get("learning_rate") != run.settings.get("learning_rate"):
        names = [name for name in names if name != "learning_rate"]  # Keras keeps it in the state.

    def read(group: str) -> None:
        arrays = engine.arrays()
        load(engine, checkpoint, group, {name: arrays[name] for name in names})

    has_best = trainer.contest is not None and trainer.contest.best_step is not None
    apart = has_best and bool(checkpoint.arrays("best"))
    read("best" if apart else "state")
    if has_best:  # By way of the devices, which cut it as this run's hosts must hold it.
        trainer.best = to_host(engine.arrays(), run._peers.host)
    if apart:
        read("state")
    trainer.validated_step = facts["validated_step"]
    _warn_if_nothing_is_left(trainer, checkpoint)


def _resume_contest(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    saved, contest = checkpoint.facts["contest"], trainer.contest
    if saved is None or contest is None:
        return
    if (saved["monitor"], saved["sign"]) != (contest.rule.monitor, contest.rule._sign()):
        best = "lowest" if saved["sign"] > 0 else "highest"
        raise matching.mismatch(checkpoint, f"stopped early by the {best} {saved['monitor']}")
    was, now = checkpoint.facts.get("validation"), trainer.facts["validation"]
    if was and (what := fingerprints.difference(was, now)):  # Its scores would not be comparable.
        raise matching.mismatch(checkpoint, f"had other validation data: see its {what}")
    contest.best_score = math.inf if saved["best_score"] is None else saved["best_score"]
    contest.best_step, contest.misses = checkpoint.facts["best_step"], saved["misses"]


def _warn_if_nothing_is_left(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    total, done = trainer.schedule.total_steps, checkpoint.step
    longer = total > checkpoint.facts["settings"]["steps"]
    if total < done:
        warn(f"The run has {done:,} steps already, more than the {total:,} asked for. It stays so.")
    elif longer and trainer.contest is not None and trainer.contest.over:
        warn(
            f"The run's patience ran out at step {done:,}, so more steps alone do not extend it. "
            "Raise early_stopping= too, or leave it out."
        )


def recover(trainer: "Trainer", run: "Run") -> bool:
    """Put the last checkpoint in place of a state that the devices have lost, if that works."""
    if run._keeper is None or run._peers.count > 1:
        return False
    try:
        if (checkpoint := run._keeper.recover()) is None:
            return False
        arrays = matching.shared_arrays(checkpoint, trainer.engine.arrays())
        load(trainer.engine, checkpoint, "state", arrays)
        run.model = trainer.engine.export()
        course.go_back_to(run, checkpoint)
        checkpoint.release()
    except Exception:  # The devices may be past use. The caller says that the weights are lost.
        return False
    return True
