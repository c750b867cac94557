"""The regulariser, the collocation loss and latent models, with no Trainer."""
