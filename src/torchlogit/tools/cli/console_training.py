"""Training as the command line shows it."""

import sys
from pathlib import Path

from torchlogit.fitting.training.entry import train as train_plainly
from torchlogit.fitting.training.job import Job, Trained
from torchlogit.fitting.training.loggers import Loggers
from torchlogit.options.groups import TrainingOptions
from torchlogit.runtime.progress import end_line
from torchlogit.tools.cli import display

# Entries x outputs. A fit of no more ends sooner than Lightning loads, and needs no checkpoint.
_QUICK_WORK = 3e7


class ConsoleTraining:
    """Says how the columns were read, then trains with a progress bar and a checkpoint."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint = checkpoint
        self.chosen: dict[str, float] = {}  # these two as `Trained` has them
        self.loggers = Loggers()

    def __call__(self, job: Job, options: TrainingOptions) -> Trained:
        if job.problem.rows.ranks.rank == 0:
            end_line()
            display.columns(job.prepared.encoder)
        work = job.problem.rows.entries * job.problem.family.outputs
        if not (options.needs_trainer or work > _QUICK_WORK or self.checkpoint.exists()):
            trained = train_plainly(job, options)
            losses = "  ".join(f"{k} {v:.5f}" for k, v in list(trained.history[-1].items())[1:])
            if not options.progress:  # whose own bar has said how the fit went
                print(f"epoch {len(trained.history)}  {losses}\n", file=sys.stderr)
            return trained
        from torchlogit.fitting.training.trainer import under_trainer
        from torchlogit.tools.cli.progress import Progress

        bars = [] if options.progress else [Progress(options.epochs if options.minibatch else None)]
        trained = under_trainer(job, options, bars, self.checkpoint)
        self.chosen, self.loggers = trained.chosen, trained.loggers
        return trained
