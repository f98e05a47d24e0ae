"""What the user declares: the study file, tables, outlines, labels and folds."""
