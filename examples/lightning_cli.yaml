# For LightningCLI, not for torchlogit train:
#   python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
seed_everything: 0
model:
  in_features: 64
  num_classes: 10
  weight_decay: 1e-4
  label_smoothing: 0.05
  lr: 0.03
  metrics: [accuracy, f1, auroc]
data:
  batch_size: 64
trainer:
  max_epochs: 50
  log_every_n_steps: 10
  callbacks:
    - class_path: torchlogit.EarlyStopping
      init_args:
        patience: 5
    - class_path: ModelCheckpoint
      init_args:
        monitor: val_loss
