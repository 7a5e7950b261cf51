"""The options, selection of layers and budgets that checkpoints and models in memory share."""
