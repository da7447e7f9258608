"""The geometry that the layouts in `frameworks/` share: axes, batches, groups and sites."""
