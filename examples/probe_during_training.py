"""Watch an autoencoder's features become linearly separable, though it never sees a label."""

import lightning
import polars as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit import examples


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
        self.decoder = nn.Linear(8, 64)

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[0])

    def on_train_epoch_end(self):
        if (self.current_epoch + 1) % 5 == 0:
            accuracy = self.trainer.callback_metrics["probe/accuracy"]
            print(f"epoch {self.current_epoch + 1}: probe accuracy {accuracy:.3f}")

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=3e-3)


torch.manual_seed(0)
digits = pl.read_csv(examples.path("example:digits")).to_torch()
x, y = digits[:, :-1] / 16, digits[:, -1]
train = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=64, shuffle=True)
validation = DataLoader(TensorDataset(x[1400:], y[1400:]), batch_size=512)

probe = torchlogit.LinearProbe(train, validation, layer="encoder", every_n_epochs=5)
trainer = lightning.Trainer(
    max_epochs=20,
    callbacks=[probe],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(Autoencoder(), train)
