"""Cross-validation, metrics, release gates and reports."""
