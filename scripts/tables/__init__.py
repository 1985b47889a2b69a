"""The built-in models on public tables, beside scikit-learn."""
