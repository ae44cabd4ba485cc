"""Makes a run longer, when its command comes again with more --steps or --epochs."""

from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.run_folder import (
    LENGTH_FLAGS,
    RunFolder,
    checkpoint_folders,
    differences,
    first_total_steps,
    sound_index,
    step_of,
)
from tfbert.training.checkpoints import BestScore
from tfbert.workflows.phases import Phases
from tfbert.workflows.planning import Run


def lengthen_if_asked(run: Run, folder: RunFolder) -> None:
    """A kill at any point leaves either the shorter run or the longer one, and the finished model with both."""
    if not folder.resumes(run.identity):
        return
    record, asked = folder.read_record(), {name: run.identity[name] for name in LENGTH_FLAGS}
    changes, before = differences(record["identity"], asked), record["total_steps"]
    if not changes or run.steps == before:
        return
    advice = f"Choose another --output (--init-from {folder.path} starts from its weights)."
    if run.steps < _fewest_steps(folder):
        raise UserError(f"{folder.path} holds a run of {before:,} steps, which cannot get shorter: {changes}. {advice}")
    folder.require_same_reading(run.data.train.histogram.tolist())
    checkpoint, index = _checkpoint_to_go_on_from(run, min(before, run.steps), folder, advice)
    if BestScore(**index.get("standing", {})).has_run_out_of(run.settings.run.patience):
        raise UserError(f"{folder.path} ran out of --patience, so a longer run would stop at the same step. {advice}")

    for later in reversed(checkpoint_folders(folder.checkpoints)):
        if step_of(later) > step_of(checkpoint):
            files.discard(later)
    folder.lengthen(asked, run.steps)
    kept = " Its model stays until there is a new one." if folder.model.is_dir() else ""
    change = "longer" if run.steps > before else "shorter"
    log.info(f"Making the run {change}, from {before:,} steps to {run.steps:,}.{kept}")


def _fewest_steps(folder: RunFolder) -> int:
    """Steps that were added to a run can be taken back for as long as it has not taken them."""
    record = folder.read_record()
    done = [*map(step_of, checkpoint_folders(folder.checkpoints))]
    return record["total_steps"] if folder.finished else max([first_total_steps(record), *done])


def _checkpoint_to_go_on_from(run: Run, steps: int, folder: RunFolder, advice: str) -> tuple[Path, dict[str, Any]]:
    """The newest, with its index. Under wsd, the newest from before the decay of a run of `steps` comes first."""
    settings, newest_first = run.settings.optimizer, checkpoint_folders(folder.checkpoints)[::-1]
    is_wsd, decays = settings.schedule == "wsd", settings.decay_power or run.identity.get("--final-mask-prob")
    last_shared = Phases.of(settings, steps).hold_end if decays else steps
    shared = [path for path in newest_first if step_of(path) <= last_shared]
    for path in [*shared, *newest_first] if is_wsd else newest_first:
        if not (index := sound_index(path)):
            continue
        if path not in shared:
            log.warning(
                f"After step {step_of(path):,} the schedule jumps to that of the new length, so the result may not be "
                "that of a run that was so long from the start. "
                + ("There is no checkpoint from before the decay." if is_wsd else "With --schedule wsd it would be.")
            )
        return path, index
    raise UserError(f"{folder.path} has no sound checkpoint, so it cannot be made longer. {advice}")
