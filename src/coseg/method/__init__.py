"""The method on arrays, which the DAG, `fit`, `predict` and the review all call."""
