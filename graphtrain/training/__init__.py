"""The one LightningModule and what surrounds it. Nothing else imports Lightning."""
