"""`LogisticModule` under LightningCLI, which needs: pip install "jsonargparse[signatures]"

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

import lightning
import polars as pl
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit import examples


class Digits(lightning.LightningDataModule):
    def __init__(self, batch_size: int = 64):
        super().__init__()
        self.batch_size = batch_size
        digits = pl.read_csv(examples.path("example:digits")).to_torch()
        self.x, self.y = digits[:, :-1] / 16, digits[:, -1]

    def train_dataloader(self):
        return DataLoader(
            TensorDataset(self.x[:1400], self.y[:1400]), self.batch_size, shuffle=True
        )

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.x[1400:], self.y[1400:]), self.batch_size)


class CLI(LightningCLI):
    """Lightning 2.6 calls a method that jsonargparse 5 has renamed. Under 4, this adds nothing."""

    def before_instantiate_classes(self):
        if not hasattr(self.parser, "instantiate_classes"):
            self.parser.instantiate_classes = self.parser.instantiate


if __name__ == "__main__":
    # Both of these fail under jsonargparse 5. The module saves its own arguments in any case.
    cli = CLI(
        torchlogit.LogisticModule,
        Digits,
        load_from_checkpoint_support=False,
        save_config_callback=None,
    )
