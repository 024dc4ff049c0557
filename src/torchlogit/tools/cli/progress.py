"""A progress bar on standard error."""

from typing import Any

from lightning import Callback, Trainer
from rich import progress
from rich.console import Console


class Progress(Callback):
    """`epochs` is None for a solver that runs until it converges."""

    def __init__(self, epochs: int | None) -> None:
        self.bar = progress.Progress(
            "epoch {task.completed}",
            progress.BarColumn(),
            progress.TimeElapsedColumn(),
            "{task.description}",
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self.task = self.bar.add_task("", total=epochs, start=False)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            self.bar.start_task(self.task)
            self.bar.start()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        losses = [pair for epoch in pl_module.history[-1:] for pair in list(epoch.items())[1:]]
        text = "  ".join(f"{name} {value:.5f}" for name, value in losses)
        self.bar.update(self.task, completed=len(pl_module.history), description=text)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.bar.update(self.task, total=len(pl_module.history))
        self._stop()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._stop()

    def _stop(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()
            self.bar.console.print()
