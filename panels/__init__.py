"""The shipped panels: one directory each, with its panel model, weights, INT8 files and model card."""
